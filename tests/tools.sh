# shellcheck shell=bash
# Finds or downloads the programs that the tests and CI need. Downloads are kept in the user's cache.

cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/tidemill
mkdir -p "$cache_directory"

exit_with_error() {
  echo "error: $*" >&2
  exit 1
}

is_on_path() {
  local program
  for program; do command -v "$program" >/dev/null || return 1; done
}

# install_from_conda PACKAGE PROGRAM...: adds only the named programs of a conda-forge package to PATH.
install_from_conda() {
  local package=$1 prefix=$cache_directory/${1%%[<>=]*} program
  shift
  if [ ! -d "$prefix/exposed" ]; then
    is_on_path micromamba || return 1
    echo "Fetching $package from conda-forge" >&2
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$package" >&2 || return 1
    mkdir "$prefix/exposed"
  fi
  for program; do
    ln -sf "$(find "$prefix"/{bin,sbin} -name "$program" -print -quit 2>/dev/null)" "$prefix/exposed/$program"
  done
  PATH=$prefix/exposed:$PATH
}

# install_from_image IMAGE PROGRAM...: copies programs and their shared libraries out of a Docker image, and
# adds them to PATH. They then run as ordinary processes, so tests can signal them and fill their disks.
install_from_image() {
  local image=$1 prefix=$cache_directory/image-${1//[^a-z0-9]/-} program
  shift
  if [ ! -d "$prefix/exposed" ]; then
    is_on_path docker && mkdir -p "$prefix" || return 1
    # shellcheck disable=SC2016
    docker run --rm --network none --entrypoint sh "$image" -c \
      'p=$(for n; do command -v "$n"; done); tar -ch --hard-dereference $p $(ldd $p | grep -o "/[^ ]* (" | tr -d "(" | sort -u) 2>/dev/null' sh "$@" |
      tar -x -C "$prefix" --transform 's,.*/,,' || return 1
    mkdir "$prefix/exposed"
  fi
  for program; do
    printf '#!/bin/sh\nexec "%s"/ld-linux* --library-path "%s" "%s" "$@"\n' "$prefix" "$prefix" "$prefix/$program" >"$prefix/exposed/$program"
    chmod +x "$prefix/exposed/$program"
  done
  PATH=$prefix/exposed:$PATH
}

# install_from_debian PACKAGE PROGRAM: adds a program to PATH by unpacking its package. Installing the package
# would start a server.
install_from_debian() {
  local prefix=$cache_directory/debian-$1
  if [ ! -x "$prefix/usr/bin/$2" ]; then
    mkdir -p "$prefix" && (cd "$prefix" && apt-get download -qq "$1" && dpkg-deb --extract ./*.deb .) >&2 || return 1
  fi
  PATH=$prefix/usr/bin:$PATH
}

# Adds a virtual environment with the packages of tests/python/requirements.txt to PATH.
install_python_packages() {
  local prefix=$cache_directory/python requirements=tests/python/requirements.txt
  if ! cmp -s "$requirements" "$prefix/requirements.txt"; then
    { python3 -m venv "$prefix" && "$prefix/bin/pip" install --quiet --disable-pip-version-check -r "$requirements"; } >&2 ||
      exit_with_error "the tests need Python 3 with venv and pip. Install the package python3-venv."
    cp "$requirements" "$prefix/requirements.txt"
  fi
  PATH=$prefix/bin:$PATH
}

install_nextest() {
  local prefix=$cache_directory/cargo-install
  PATH=$PATH:$prefix/bin
  is_on_path cargo-nextest || install_from_conda cargo-nextest cargo-nextest ||
    cargo install --locked --root "$prefix" cargo-nextest
}

install_benchmark_peers() {
  is_on_path victoria-metrics || install_from_debian victoria-metrics victoria-metrics ||
    exit_with_error "the benchmark needs victoria-metrics, from the Debian package of that name."
  is_on_path influxd || install_from_debian influxdb influxd ||
    exit_with_error "the benchmark needs influxd, from the Debian package influxdb."
}

# Provides the servers, clients and libraries that the integration tests start.
install_test_tools() {
  PATH=$PATH:/usr/sbin

  is_on_path mongod mongos || install_from_conda mongodb mongod mongos ||
    install_from_image "${TIDEMILL_TEST_MONGO_IMAGE:-mongo:8}" mongod mongos ||
    exit_with_error "the tests need mongod and mongos. Install MongoDB 6 or later, or micromamba, or Docker."

  is_on_path mosquitto{,_sub,_pub,_passwd} || install_from_conda mosquitto mosquitto{,_sub,_pub,_passwd} ||
    exit_with_error "the tests need Mosquitto. Install the packages mosquitto and mosquitto-clients, or micromamba."

  export TIDEMILL_TEST_BROWSER=${TIDEMILL_TEST_BROWSER:-$(command -v chromium chromium-browser google-chrome | head -n 1)}
  [ -n "$TIDEMILL_TEST_BROWSER" ] || exit_with_error "the tests need Chromium. Install the package chromium."

  is_on_path protoc || install_from_conda libprotobuf protoc ||
    exit_with_error "the tests need protoc. Install the package protobuf-compiler, or micromamba."
  is_on_path systemd-analyze ip ||
    exit_with_error "the tests need systemd-analyze and ip. Install the packages systemd and iproute2."

  export TIDEMILL_TEST_FAKETIME=${TIDEMILL_TEST_FAKETIME:-$(find /usr/lib* /usr/local/lib -name libfaketimeMT.so.1 -print -quit 2>/dev/null)}
  [ -n "$TIDEMILL_TEST_FAKETIME" ] ||
    exit_with_error "the tests set programs' clocks with libfaketime. Install the package libfaketime."

  install_python_packages
  run_in_mount_namespace true ||
    exit_with_error "the tests need a mount namespace. Run them on Linux, as root or with unprivileged user namespaces allowed."
}

# The tests mount small file systems and fill them. The namespace permits that, and unmounts them on exit.
run_in_mount_namespace() {
  local flags=(--mount)
  [ "$(id -u)" = 0 ] || flags+=(--user --map-root-user)
  unshare "${flags[@]}" "$@"
}
