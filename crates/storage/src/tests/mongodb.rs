//! The parts of the MongoDB backend that need no server.

use std::net::TcpListener;

use tidemill_runtime::Clock;

use super::fixture::START_TIME;
use crate::{backend::mongo::validate_mongodb_uri, storage::Storage};

#[test]
fn name_and_errors_contain_no_password() {
    let storage =
        Storage::open_mongodb("mongodb://user:hunter2@db:27017/plant?w=1", Clock::simulated(START_TIME));
    assert_eq!(storage.unwrap().name(), "MongoDB at db:27017/plant");
    assert!(!validate_mongodb_uri("postgres://user:hunter2@db").unwrap_err().to_string().contains("hunter2"));
}

#[tokio::test]
async fn failed_server_selection_reports_the_connection_error() {
    let closed_address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let uri = format!("mongodb://{closed_address}/?serverSelectionTimeoutMS=500");
    let storage = Storage::open_mongodb(&uri, Clock::simulated(START_TIME)).unwrap();
    let message = storage.diagnostics().check_readable().await.unwrap_err().to_string();
    assert!(
        message.starts_with(&format!("cannot use MongoDB at {closed_address}: Connection refused")),
        "{message}"
    );
}
