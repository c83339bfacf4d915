//! The caching, compression and security headers of the dashboard's files.

use axum::http::StatusCode;

use super::fixture::Fixture;

const ACCEPT_GZIP: &[(&str, &str)] = &[("accept-encoding", "gzip")];

#[tokio::test(start_paused = true)]
async fn asset_has_its_media_type_and_security_headers() {
    let fixture = Fixture::new().await;
    for (path, media_type) in [
        ("/", "text/html; charset=utf-8"),
        ("/app.js", "text/javascript; charset=utf-8"),
        ("/style/base.css", "text/css; charset=utf-8"),
        ("/icon.svg", "image/svg+xml"),
    ] {
        let response = fixture.send_request("GET", path, &[]).await;
        assert_eq!(response.status, StatusCode::OK, "{path}");
        assert_eq!(response.headers["content-type"], media_type);
        assert_eq!(response.headers["cache-control"], "no-cache");
        assert_eq!(response.headers["x-content-type-options"], "nosniff");
        assert!(
            response.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'self'")
        );
    }
    let response = fixture.send_request("POST", "/", &[]).await;
    assert!(response.status == StatusCode::METHOD_NOT_ALLOWED && response.parse_json()["error"].is_string());
}

#[tokio::test(start_paused = true)]
async fn only_the_matching_etag_gets_not_modified() {
    let fixture = Fixture::new().await;
    let first_response = fixture.send_request("GET", "/app.js", ACCEPT_GZIP).await;
    let headers = [("if-none-match", first_response.headers["etag"].to_str().unwrap()), ACCEPT_GZIP[0]];
    let response = fixture.send_request("GET", "/app.js", &headers).await;
    assert_eq!((response.status, response.text()), (StatusCode::NOT_MODIFIED, ""));
    assert_eq!(fixture.send_request("GET", "/", &headers).await.status, StatusCode::OK);
}

#[tokio::test(start_paused = true)]
async fn assets_are_compressed_and_api_responses_are_not() {
    let fixture = Fixture::new().await;
    let uncompressed = fixture.send_request("GET", "/app.js", &[]).await;
    assert_eq!(uncompressed.text(), include_str!("../../web/app.js"));
    let compressed = fixture.send_request("GET", "/app.js", ACCEPT_GZIP).await;
    assert_eq!(compressed.headers["content-encoding"], "gzip");
    assert!(compressed.body.len() < uncompressed.body.len());
    let api_response = fixture.send_request("GET", "/api/v1/series", ACCEPT_GZIP).await;
    assert!(!api_response.headers.contains_key("content-encoding"));
}
