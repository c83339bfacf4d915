//! Serves the dashboard's files, which are embedded in the executable.

use axum::{
    Router,
    http::{
        HeaderMap, StatusCode,
        header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, IF_NONE_MATCH},
    },
    response::{IntoResponse, Response},
    routing::get,
};
use rust_embed::{Embed, EmbeddedFile};
use tower_http::compression::CompressionLayer;

/// Allows inline styles, because the charts set sizes and colors that way.
const DASHBOARD_SECURITY_POLICY: &str = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'self'";

#[derive(Embed)]
#[folder = "web"]
struct Assets;

pub(crate) fn build_router() -> Router {
    let router = Assets::iter().fold(Router::new(), |router, file_name| {
        let path = format!("/{}", file_name.trim_end_matches("index.html"));
        let handler = async move |request_headers: HeaderMap| {
            serve_asset(Assets::get(&file_name).expect("every listed asset is embedded"), &request_headers)
        };
        router.route(&path, get(handler))
    });
    router.route_layer(CompressionLayer::new())
}

fn serve_asset(asset: EmbeddedFile, request_headers: &HeaderMap) -> Response {
    let hash_prefix = *asset.metadata.sha256_hash().first_chunk().expect("a SHA-256 hash has 32 bytes");
    // The ETag is weak because the compressed and uncompressed representations share it.
    let etag = format!("W/\"{:016x}\"", u64::from_be_bytes(hash_prefix));
    if request_headers.get(IF_NONE_MATCH).is_some_and(|cached_etag| *cached_etag == etag) {
        return (StatusCode::NOT_MODIFIED, [(ETAG, etag)]).into_response();
    }
    let media_type = asset.metadata.mimetype();
    let charset = if media_type.starts_with("text/") { "; charset=utf-8" } else { "" };
    (
        [(CONTENT_TYPE, format!("{media_type}{charset}")), (ETAG, etag)],
        [(CACHE_CONTROL, "no-cache"), (CONTENT_SECURITY_POLICY, DASHBOARD_SECURITY_POLICY)],
        asset.data,
    )
        .into_response()
}
