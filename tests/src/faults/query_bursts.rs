//! Bursts of queries whose responses would together exceed the API's memory cap.

use std::{
    io::{self, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

use tidemill_core::DAY;

use super::workload::{START_TIME, format_stream_series_name};

/// The limit on the API process's data segment, which includes its heap and its threads' stacks.
pub const API_MEMORY_CAP_BYTES: u64 = 1 << 30;
const QUERIES_PER_BURST: u64 = 8;
const SOCKET_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClientBehavior {
    ReadsResponse,
    NeverReads,
}

/// Sends queries of almost two million rows each. Returns their connections, which the caller shuts down.
pub fn send_query_burst(api_port: u16, behavior: ClientBehavior) -> Vec<TcpStream> {
    let send_query = |query_index: u64| {
        let [first_series, second_series] = [query_index, query_index + 1].map(format_stream_series_name);
        let from = START_TIME - 689 * DAY;
        let to = START_TIME + DAY;
        let mut connection = TcpStream::connect(("127.0.0.1", api_port))?;
        connection.set_read_timeout(Some(SOCKET_TIMEOUT))?;
        write!(
            connection,
            "GET /api/v1/bins?series={first_series}&series={second_series}&from={from}&to={to}&format=rows \
             HTTP/1.1\r\nHost: localhost\r\n\r\n"
        )?;
        if behavior == ClientBehavior::ReadsResponse {
            let mut response = connection.try_clone()?;
            thread::spawn(move || io::copy(&mut response, &mut io::sink()));
        }
        io::Result::Ok(connection)
    };
    // Another fault may have killed the API.
    (0..QUERIES_PER_BURST).filter_map(|query_index| send_query(query_index).ok()).collect()
}
