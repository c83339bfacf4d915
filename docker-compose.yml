# `docker compose up` starts everything, with a simulated office. See docs/compose.md.
name: tidemill

x-service: &service
  image: ${TIDEMILL_IMAGE:-tidemill:local}
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  extra_hosts: ["host.docker.internal:host-gateway"]
  logging: &logging
    driver: local
  healthcheck:
    test: [CMD, tidemill, ready]
    interval: 5s
    start_period: 30s

x-environment: &environment
  TIDEMILL_HTTP_LISTEN: 0.0.0.0:8080
  # Plain ports are published on loopback only. deploy/compose/lan.yml adds ports for the network.
  TIDEMILL_PUBLISHED_ON_LOOPBACK: "true"
  TIDEMILL_BROKER: mqtt://broker:1883
  TIDEMILL_STORE_FILE: /run/tidemill/mongodb
  TIDEMILL_CONFIG: /etc/tidemill/tidemill.toml

x-config: &config ${CONFIG_DIR:-./deploy/compose/config}:/etc/tidemill:ro,z

x-with-store: &with-store
  <<: *service
  environment: *environment
  volumes: [*config, "secrets:/run/tidemill:ro"]
  depends_on:
    mongo-users:
      condition: service_completed_successfully

services:
  mongo:
    image: ${MONGO_IMAGE:-mongo:8}
    command: [mongod, --auth, --bind_ip_all, --quiet]
    environment:
      # The image sets 0, with which mongod exits on Linux 6.19 to 7.0.13 (SERVER-121912).
      GLIBC_TUNABLES: glibc.pthread.rseq=1
    restart: unless-stopped
    stop_grace_period: 1m
    logging: *logging
    volumes: ["mongo:/data/db", "mongo-config:/data/configdb"]
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/27017"]
      interval: 3s
      start_period: 5m

  # Generates MongoDB's passwords on the first start, and then exits.
  mongo-users:
    <<: *service
    command: mongodb-users --secrets /run/tidemill --known-as mongo:27017
    # MongoDB only lets its own host create the first user.
    network_mode: service:mongo
    extra_hosts: []
    restart: "no"
    healthcheck:
      disable: true
    volumes: ["secrets:/run/tidemill"]
    depends_on:
      mongo:
        condition: service_healthy

  broker:
    <<: *service
    command: broker --mqtt-listen 0.0.0.0:1883
    environment: *environment
    ports: ["127.0.0.1:${MQTT_PORT:-1883}:1883"]
    volumes: [*config, "broker:/data", "security:/data/security:ro"]

  # Tidemill's broker has one inside. deploy/compose/own-broker.yml starts this one.
  gateway:
    <<: *service
    profiles: [unused]
    command: gateway
    environment: *environment
    volumes: [*config, "gateway:/data"]

  stream-writer:
    <<: *with-store
    command: stream-writer

  bucket-writer:
    <<: *with-store
    command: bucket-writer

  api:
    <<: *with-store
    command: api
    ports: ["127.0.0.1:${HTTP_PORT:-8080}:8080"]
    volumes: [*config, "secrets:/run/tidemill:ro", "security:/data/security:ro"]
    # Builds the image that all of Tidemill's services run.
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: [BUILD_FLAGS, BUILD_IMAGE, RUNTIME_IMAGE]

  edge:
    <<: *service
    # A real brickd gets a site of its own, so its readings never mix with simulated ones.
    command: edge --brickd ${TIDEMILL_BRICKD:-simulator} ${TIDEMILL_BRICKD:+--site "${TIDEMILL_SITE:-office}"}
    environment:
      <<: *environment
      TIDEMILL_SITE: simulated
    volumes: [*config, "outbox:/data"]

  simulator:
    <<: *service
    extends:
      file: deploy/compose/simulator.yml
      service: simulator${TIDEMILL_BRICKD:+-off}
    command: sim office --listen 0.0.0.0:4223
    environment: *environment
    volumes: [*config]

  # `docker compose --profile hotel up -d`
  hotel:
    <<: *service
    profiles: [hotel]
    command: sim hotel --rooms ${HOTEL_ROOMS:-1000}
    environment: *environment
    volumes: [*config]

  # `docker compose run --rm tidemill status`, and any other command
  tidemill:
    <<: *service
    profiles: [tools]
    restart: "no"
    environment:
      <<: *environment
      TIDEMILL_API: ${TIDEMILL_API:-http://api:8080}
    volumes: [*config, "secrets:/run/tidemill:ro", "security:/data/security"]

  # `docker compose run --rm mongosh`
  mongosh:
    image: ${MONGO_IMAGE:-mongo:8}
    profiles: [tools]
    entrypoint: [bash, -c, 'exec mongosh "$$(cat /run/tidemill/mongodb)" "$$@"', mongosh]
    volumes: ["secrets:/run/tidemill:ro"]

volumes:
  mongo:
  mongo-config:
  secrets:
  security:
  broker:
  outbox:
  gateway:
