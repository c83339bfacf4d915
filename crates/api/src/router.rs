//! Assembles the HTTP router.

use std::sync::Arc;

use axum::{
    Json, Router,
    http::{HeaderValue, Method, StatusCode, Uri, header::X_CONTENT_TYPE_OPTIONS},
    middleware::from_fn_with_state,
    routing::get,
};
use tower_http::set_header::SetResponseHeaderLayer;

use crate::{
    assets,
    context::AppState,
    error::ApiError,
    middleware::enforce_limits,
    openapi::{self, DOCUMENT_PATH, SchemaRegistry},
    routes::list_routes,
};

pub(crate) fn build_router(app: Arc<AppState>) -> Router {
    let mut schemas = SchemaRegistry::default();
    let mut router = Router::new();
    let mut endpoints = Vec::new();
    for route in list_routes(&mut schemas) {
        router = router.route(&route.endpoint.path, route.handler);
        endpoints.push(route.endpoint);
    }
    let document = Arc::new(openapi::build_document(endpoints, schemas));
    router
        .route_layer(from_fn_with_state(app.clone(), enforce_limits))
        .route(DOCUMENT_PATH, get(async || Json(document)))
        .with_state(app)
        .merge(assets::build_router())
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("no route matches the path {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("the method {method} is not allowed for the path {}", uri.path());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
        })
        .layer(SetResponseHeaderLayer::overriding(
            X_CONTENT_TYPE_OPTIONS,
            HeaderValue::from_static("nosniff"),
        ))
}
