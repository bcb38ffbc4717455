# shellcheck shell=bash disable=SC2034
# Sourced by the other scripts: where things are.

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
cache=$root/.cache
tools=$cache/tools/bin
target=${CARGO_TARGET_DIR:-$root/target}
# PROFILE=dev builds in a fraction of the time, and stays out of dist/. Its guard and allocator are
# those of a release.
profile=${PROFILE:-release}
if [ "$profile" = release ]; then
  built=$target/release dist=$root/dist
else
  built=$target/debug dist=$target/debug/dist
fi
export TRANCHE_LIBRARIES_TARGET_DIR=$target/libraries
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$root/Cargo.toml")
export PATH=$tools:$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Copies programs into a root folder, with the C library that they need.
# Usage: add_runtime ROOT_DIR PROGRAM...
add_runtime() {
  local folder=$1 libraries library
  libraries=$(dirname "$(realpath /lib64/ld-linux-x86-64.so.2)")
  mkdir -p "$folder"/{usr/lib/x86_64-linux-gnu,usr/lib64,usr/bin,usr/share/doc,etc}
  for library in lib lib64 bin; do ln -sfn usr/$library "$folder/$library"; done
  cp "$libraries/ld-linux-x86-64.so.2" "$folder/usr/lib64/"
  # NVIDIA's libraries are loaded later, and ask for the last four by name.
  for library in libc.so.6 libgcc_s.so.1 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1; do
    cp -L "$libraries/$library" "$folder/usr/lib/x86_64-linux-gnu/"
  done
  for library in libc6 libgcc-s1; do
    [ ! -e /usr/share/doc/$library/copyright ] || cp -L /usr/share/doc/$library/copyright "$folder/usr/share/doc/$library"
  done
  cp "${@:2}" "$folder/usr/bin/"
}
