# shellcheck shell=bash
# Shared by the scripts that build substitutes for the public images, for machines that reach no registry.

# shellcheck source=tests/tools.sh
source tests/tools.sh

# The images run programs that were compiled on the host, so they use the host's Debian release.
debian_release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
export debian_root=$cache_directory/debian-$debian_release

staging_directory=$(mktemp -d)
trap 'rm -rf "$staging_directory"' EXIT

has_image() { docker image inspect "tidemill-substitute-$1" >/dev/null 2>&1; }

# import_image NAME DOCKERFILE_LINE TAR_ARGUMENT...
import_image() {
  tar --create "${@:3}" | docker import --change "$2" - "tidemill-substitute-$1" >/dev/null
}
