# docker-compose.yml picks one of these, by whether TIDEMILL_BRICKD is set.
services:
  simulator:
    scale: 1
  simulator-off:
    scale: 0
