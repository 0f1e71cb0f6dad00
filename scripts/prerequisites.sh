#!/bin/sh
# Says in one line what to install if the set-up cannot work. Usage: prerequisites.sh PYTHON
python=$1

missing() {
  echo "$1" >&2
  exit 1
}

any_of() {
  for program; do
    command -v "$program" >/dev/null 2>&1 && return 0
  done
  return 1
}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
  missing "Install Python 3.11 or newer, or name it: make PYTHON=python3.12 ..."
"$python" -c 'import ensurepip, venv' 2>/dev/null ||
  missing "Install Python's venv module: apt install python3-venv"
"$python" -c 'import sysconfig as s; open(s.get_path("include") + "/Python.h")' 2>/dev/null ||
  missing "Install Python's C headers: apt install python3-dev, or dnf install python3-devel"

compilers="apt install build-essential, dnf install gcc-c++, or xcode-select --install"
# Unquoted, since CC may be a command with arguments.
any_of ${CC:-cc gcc clang} || missing "Install a C compiler: $compilers"
any_of ${CXX:-c++ g++ clang++} || missing "Install a C++ compiler: $compilers"
