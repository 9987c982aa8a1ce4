#!/bin/sh
# g++ for the tests. KeOps' formulas compile in half the time without -O3 and -flto.
case "$*" in
  *pykeops_cpp_*) exec g++ "$@" -Og -fno-lto ;;
  *) exec g++ "$@" ;;
esac
