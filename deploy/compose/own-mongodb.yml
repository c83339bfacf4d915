# Uses the MongoDB in TIDEMILL_STORE, and starts none.
x-with-store: &with-store
  environment:
    TIDEMILL_STORE: ${TIDEMILL_STORE:?set it to your MongoDB's URI}

services:
  mongo:
    profiles: [unused]
  mongo-users:
    profiles: [unused]
  stream-writer:
    <<: *with-store
    depends_on: !reset {}
  bucket-writer:
    <<: *with-store
    depends_on: !reset {}
  api:
    <<: *with-store
    depends_on: !reset {}
  tidemill: *with-store
  mongosh:
    <<: *with-store
    entrypoint: [bash, -c, 'exec mongosh "$$TIDEMILL_STORE" "$$@"', mongosh]
