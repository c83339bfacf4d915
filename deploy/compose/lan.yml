# Opens the broker and the dashboard to the network, over TLS and to users only. See docs/security.md.
# The plain ports stay on the host's loopback.
services:
  broker:
    environment:
      TIDEMILL_MQTTS_LISTEN: 0.0.0.0:8883
    ports: ["${LAN_ADDRESS:-0.0.0.0}:${MQTTS_PORT:-8883}:8883"]
  api:
    environment:
      TIDEMILL_HTTPS_LISTEN: 0.0.0.0:8443
    ports: ["${LAN_ADDRESS:-0.0.0.0}:${HTTPS_PORT:-8443}:8443"]
