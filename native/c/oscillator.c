/* A program that simulates a struck spring, which stiffens as it stretches:
 *
 *   x'' = -damping x' - stiffness x - hardening x^3,   x(0) = 0,   x'(0) = kick.
 *
 * Usage: oscillator DAMPING STIFFNESS HARDENING KICK
 * It prints x at 40 times, 0.002 s apart, with six digits. Units are metres and seconds.
 * Bad arguments, or a motion that runs away, give a message and a status of 1.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { PARAMETERS = 4, READINGS = 40, STEPS_PER_READING = 2000 };
static const double INTERVAL = 0.002;

static int fail(const char *message) {
  fprintf(stderr, "oscillator: %s\n", message);
  return 1;
}

static double acceleration(const double *p, double x, double v) {
  return -p[0] * v - p[1] * x - p[2] * x * x * x;
}

/* One step of the classical Runge-Kutta method. */
static void advance(const double *p, double dt, double *x, double *v) {
  const double v1 = *v, a1 = acceleration(p, *x, v1);
  const double v2 = *v + dt / 2 * a1, a2 = acceleration(p, *x + dt / 2 * v1, v2);
  const double v3 = *v + dt / 2 * a2, a3 = acceleration(p, *x + dt / 2 * v2, v3);
  const double v4 = *v + dt * a3, a4 = acceleration(p, *x + dt * v3, v4);
  *x += dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4);
  *v += dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4);
}

int main(int argc, char **argv) {
  if (argc != 1 + PARAMETERS) return fail("give DAMPING STIFFNESS HARDENING KICK");
  double p[PARAMETERS];
  for (int i = 0; i < PARAMETERS; i++) {
    char *end;
    p[i] = strtod(argv[1 + i], &end);
    if (end == argv[1 + i] || *end || !isfinite(p[i])) return fail("an argument is not a number");
    if (p[i] < 0) return fail("no argument may be negative");
  }
  double x = 0, v = p[3];
  for (int reading = 0; reading < READINGS; reading++) {
    for (int step = 0; step < STEPS_PER_READING; step++) {
      advance(p, INTERVAL / STEPS_PER_READING, &x, &v);
    }
    if (!isfinite(x)) return fail("the motion ran away");
    printf("%.6g\n", x);
  }
  return 0;
}
