#!/bin/bash
# Runs Windows' Python under Wine, with this checkout's ftlaunch and torch's Windows build for CPUs:
#
#   scripts/wine.sh -m ftlaunch doctor
#
# It needs micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64. The first call installs 2 GB under
# build/windows. Exit status 77 means that a program is missing.
set -eu

for program in wine micromamba x86_64-w64-mingw32-ld; do
  command -v "$program" >/dev/null || { echo "$program is not installed" >&2; exit 77; }
done
root=$(dirname "$(dirname "$(readlink -f "$0")")")
home=$root/build/windows
export WINEPREFIX=$home/wine WINEDEBUG=-all
# numpy needs Microsoft's C runtime. Wine would offer to download Mono and Gecko, and hold a crash in its debugger.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe=d"
export KMP_AFFINITY=disabled # torch's OpenMP asks for a processor layout that Wine does not give.

if [ ! -e "$home/.installed" ]; then
  echo "Installing Python for Windows in $home ..." >&2
  rm -rf "$home" && mkdir -p "$home"
  micromamba create --quiet --yes --platform win-64 --prefix "$home/python" --channel conda-forge python=3.11
  # Rust wheels ask this library for random numbers, and Wine 8 has the function under another name.
  printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/forward.def"
  x86_64-w64-mingw32-ld --shared --entry=0 -o "$home/python/bcryptprimitives.dll" "$home/forward.def"
  # pip would choose dependencies for Linux, even with --platform.
  python3 -m venv "$home/installer" && "$home/installer/bin/pip" install --quiet uv
  wine winecfg -v win10
  touch "$home/.installed"
fi
"$home/installer/bin/uv" pip install --quiet --python "$home/installer" --python-platform windows --python-version 3.11 \
  --target "$home/python/Lib/site-packages" --constraint "$root/constraints.txt" --reinstall-package ftlaunch "$root[test]"

export WINEPATH="Z:$home/python/Library/bin"
# Wine cannot hand a plain file to Python as a standard stream, so they all go through pipes.
set -o pipefail
wine "$home/python/python.exe" "$@" 2>&1 < <(cat) | cat
