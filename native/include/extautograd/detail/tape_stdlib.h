// What the taped build calls in place of stdlib.h's and time.h's functions that mind the size of a
// double. Include this in one file of a program.
#pragma once

#include <extautograd/tape.h>
#include <stdlib.h>
#include <time.h>

#ifdef __clang__
#pragma clang diagnostic ignored "-Wreturn-type-c-linkage"  // Only C++ calls these.
#endif

namespace extautograd {
extern "C" {
// What these return is a constant.
Number atof_taped(const char *text) { return atof(text); }
Number strtod_taped(const char *text, char **end) { return strtod(text, end); }
Float strtof_taped(const char *text, char **end) { return strtof(text, end); }
Number strtold_taped(const char *text, char **end) { return strtold(text, end); }
Number drand48_taped() { return drand48(); }
Number erand48_taped(unsigned short *state) { return erand48(state); }
Number difftime_taped(time_t end, time_t start) { return difftime(end, start); }

// A Number is three doubles wide. Thrice the room keeps a size written as `8 * n` in its block.
void *malloc_taped(size_t bytes) { return calloc(bytes, 3); }
void *calloc_taped(size_t count, size_t bytes) { return calloc(count, 3 * bytes); }
void *realloc_taped(void *block, size_t bytes) { return realloc(block, 3 * bytes); }
void *aligned_alloc_taped(size_t to, size_t bytes) { return aligned_alloc(to, 3 * bytes); }
}

}  // namespace extautograd
