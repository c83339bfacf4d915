//! The HTTP middleware for authentication, authorization, and CSRF and DNS rebinding protection, and the
//! session routes.

use std::net::IpAddr;

use axum::{
    Json, Router,
    extract::{Request, State, rejection::JsonRejection},
    http::{
        HeaderMap, StatusCode, Version,
        header::{
            AUTHORIZATION, AsHeaderName, CONNECTION, COOKIE, HOST, ORIGIN, SET_COOKIE, WWW_AUTHENTICATE,
        },
        uri::Authority,
    },
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::json;
use tidemill_core::{DurationMs, SECOND};
use tidemill_runtime::Clock;

use crate::users::{Login, Role, SESSION_LIFETIME, UserRegistry};

const SESSION_PATH: &str = "/api/v1/session";
const COOKIE_PREFIX: &str = "tidemill=";

/// The names under which containers reach their host. The domain `.internal` is never delegated in the public DNS.
const CONTAINER_HOST_NAMES: [&str; 9] = [
    "host.docker.internal",
    "gateway.docker.internal",
    "kubernetes.docker.internal",
    "host.containers.internal",
    "host.k3d.internal",
    "host.lima.internal",
    "host.minikube.internal",
    "host.orb.internal",
    "host.rancher-desktop.internal",
];

/// Reverse proxies add at least one of these headers, except for nginx.
const PROXY_HEADERS: [&str; 6] =
    ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"];

/// A request extension that names the user who sent the request. It is absent if the route or the listener
/// requires no authentication.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AuthenticatedUser {
    pub name: String,
}

/// The authentication settings of one listener.
#[derive(Clone)]
pub(crate) struct AuthState {
    pub users: UserRegistry,
    pub clock: Clock,
    pub is_loopback_only: bool,
    pub is_tls: bool,
}

impl AuthState {
    fn is_login_required(&self) -> bool {
        !self.is_loopback_only || self.users.has_http_users()
    }

    /// Uses the `Authorization` header if the request has one, and otherwise the session cookie.
    async fn authenticate_request(&self, headers: &HeaderMap) -> Option<Login> {
        if let Some((_, encoded)) = get_header(headers, AUTHORIZATION).and_then(|value| value.split_once(' '))
        {
            let credentials = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
            let (name, password) = credentials.split_once(':')?;
            return self.users.authenticate(name, password).await;
        }
        get_header(headers, COOKIE)?
            .split(';')
            .filter_map(|cookie| cookie.trim().strip_prefix(COOKIE_PREFIX))
            .find_map(|token| self.users.authenticate_session_token(token, self.clock.now()))
    }

    fn format_session_cookie(&self, token: &str, lifetime: DurationMs) -> String {
        let max_age = lifetime / SECOND;
        let secure_attribute = if self.is_tls { "; Secure" } else { "" };
        format!(
            "{COOKIE_PREFIX}{token}; Path=/; Max-Age={max_age}; HttpOnly; SameSite=Strict{secure_attribute}"
        )
    }
}

/// Adds the session routes to `router`, and wraps all routes in the middleware.
pub(crate) fn add_authentication(router: Router, state: AuthState) -> Router {
    let session_router = Router::new()
        .route(SESSION_PATH, get(get_session).post(create_session).delete(delete_session))
        .with_state(state.clone());
    router.merge(session_router).layer(from_fn_with_state(state, authorize_request))
}

fn build_error_response(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({ "error": message }))).into_response()
}

fn build_unauthorized_response(request_headers: &HeaderMap) -> Response {
    // The dashboard sends `X-Requested-With`. A challenge would open the browser's own dialog over its login form.
    let challenge = (!request_headers.contains_key("x-requested-with"))
        .then_some([(WWW_AUTHENTICATE, "Basic realm=\"Tidemill\"")]);
    (challenge, build_error_response(StatusCode::UNAUTHORIZED, "log in as a viewer or an admin"))
        .into_response()
}

/// A value that is not visible ASCII is returned as an empty string, so that it still counts as present.
fn get_header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Returns true if DNS rebinding cannot produce the `Host` header `host`. An attacker can point a public domain at
/// this machine, but not an IP address, a single-label name, a subdomain of `localhost` or one of
/// [`CONTAINER_HOST_NAMES`].
fn is_trusted_host(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.parse::<IpAddr>().is_ok()
            || !name.contains('.')
            || name.ends_with(".localhost")
            || CONTAINER_HOST_NAMES.iter().any(|trusted_name| name.eq_ignore_ascii_case(trusted_name))
    })
}

/// Returns true if a reverse proxy relayed `request`, whose client may then be on any machine. By default, nginx
/// relays with HTTP/1.0 and `Connection: close`, which a client of that version has no reason to send.
fn is_proxied(request: &Request) -> bool {
    let headers = request.headers();
    PROXY_HEADERS.iter().any(|name| headers.contains_key(*name))
        || (request.version() == Version::HTTP_10 && get_header(headers, CONNECTION) == Some("close"))
}

/// The dashboard's static assets and the liveness of the process are public.
fn is_protected_path(path: &str) -> bool {
    path.starts_with("/api/") || path == "/metrics"
}

/// Returns true if a page of another origin sent the request. Top-level navigation is allowed.
fn is_cross_origin(headers: &HeaderMap, path: &str) -> bool {
    let has_foreign_origin = get_header(headers, ORIGIN)
        .is_some_and(|origin| origin.split_once("://").map(|(_, host)| host) != get_header(headers, HOST));
    // The suffix matches `cross-site` and `same-site`, but not `same-origin` or `none`.
    let is_foreign_subresource = get_header(headers, "sec-fetch-site")
        .is_some_and(|site| site.ends_with("-site"))
        && get_header(headers, "sec-fetch-dest") != Some("document");
    has_foreign_origin || (is_protected_path(path) && is_foreign_subresource)
}

async fn authorize_request(State(state): State<AuthState>, mut request: Request, next: Next) -> Response {
    let headers = request.headers();
    let path = request.uri().path();
    if is_cross_origin(headers, path) {
        return build_error_response(StatusCode::FORBIDDEN, "cross-origin requests are refused");
    }
    if !state.is_login_required() {
        if !get_header(headers, HOST).is_none_or(is_trusted_host) {
            let message = "without users, the Host header must be localhost, a name without dots or an IP address; \
                           see `tidemill user add`";
            return build_error_response(StatusCode::FORBIDDEN, message);
        }
        if is_proxied(&request) {
            if path == "/readyz" {
                return next.run(request).await.status().into_response();
            }
            if is_protected_path(path) {
                let message =
                    "without users, requests through a reverse proxy are refused; see `tidemill user add`";
                return build_error_response(StatusCode::FORBIDDEN, message);
            }
        }
    } else if path == "/readyz" && state.authenticate_request(headers).await.is_none() {
        // Anonymous clients get only the status code, because the body contains host names and file paths.
        return next.run(request).await.status().into_response();
    } else if is_protected_path(path) && path != SESSION_PATH {
        let Some(login) = state.authenticate_request(headers).await else {
            return build_unauthorized_response(headers);
        };
        if !request.method().is_safe() && login.user.role != Role::Admin {
            let message = format!("{} requests require the admin role", request.method());
            return build_error_response(StatusCode::FORBIDDEN, &message);
        }
        if !login.user.role.has_http_access() {
            return build_error_response(
                StatusCode::FORBIDDEN,
                "HTTP access requires the viewer or admin role",
            );
        }
        request.extensions_mut().insert(AuthenticatedUser { name: login.name });
    }
    next.run(request).await
}

async fn get_session(State(state): State<AuthState>, headers: HeaderMap) -> Response {
    let login = state.authenticate_request(&headers).await.filter(|login| login.user.role.has_http_access());
    Json(json!({ "login_needed": state.is_login_required(), "name": login.map(|login| login.name) }))
        .into_response()
}

#[derive(Deserialize)]
struct Credentials {
    name: String,
    password: String,
}

async fn create_session(
    State(state): State<AuthState>,
    body: Result<Json<Credentials>, JsonRejection>,
) -> Response {
    let Ok(Json(Credentials { name, password })) = body else {
        let message = "the request body must be JSON with the fields \"name\" and \"password\"";
        return build_error_response(StatusCode::BAD_REQUEST, message);
    };
    match state.users.authenticate(&name, &password).await {
        Some(login) if login.user.role.has_http_access() => {
            let token = login.create_session_token(state.clock.now() + SESSION_LIFETIME);
            let cookie = state.format_session_cookie(&token, SESSION_LIFETIME);
            ([(SET_COOKIE, cookie)], Json(json!({ "name": name }))).into_response()
        }
        Some(_) => {
            build_error_response(StatusCode::FORBIDDEN, "logging in requires the viewer or admin role")
        }
        None => build_error_response(StatusCode::UNAUTHORIZED, "the name or the password is wrong"),
    }
}

async fn delete_session(State(state): State<AuthState>) -> Response {
    ([(SET_COOKIE, state.format_session_cookie("", 0))], Json(json!({ "name": null }))).into_response()
}

#[cfg(test)]
mod tests {
    use axum::{
        Extension,
        body::{Body, to_bytes},
        http::header::CONTENT_TYPE,
        routing::any,
    };
    use tempfile::TempDir;
    use tidemill_core::Timestamp;
    use tower::ServiceExt;

    use super::*;
    use crate::users::{User, update_users};
    use tidemill_core::DAY;

    const ACTOR_PATH: &str = "/api/v1/actor";

    /// A loopback router whose only route returns the name of the [`AuthenticatedUser`].
    struct TestServer {
        router: Router,
        clock: Clock,
        _directory: TempDir,
    }

    impl TestServer {
        /// Every user has the password `secret`.
        fn new(users: &[(&str, Role)]) -> TestServer {
            let directory = TempDir::new().unwrap();
            for (name, role) in users {
                let user = User::new(*role, None, Vec::new(), "secret").unwrap();
                update_users(directory.path(), |table| {
                    table.insert((*name).to_owned(), user);
                    Ok(())
                })
                .unwrap();
            }
            let clock = Clock::simulated(Timestamp::UNIX_EPOCH);
            let users = UserRegistry::watch_directory(directory.path()).unwrap();
            let state = AuthState { users, clock: clock.clone(), is_loopback_only: true, is_tls: false };
            let get_actor = async |user: Option<Extension<AuthenticatedUser>>| {
                user.map_or_else(|| "anonymous".to_owned(), |user| user.0.name)
            };
            let router = add_authentication(Router::new().route(ACTOR_PATH, any(get_actor)), state);
            TestServer { router, clock, _directory: directory }
        }

        /// Returns the body of a successful response, or the status code of a failed one.
        async fn request_actor(&self, method: &str, (name, value): (&str, &str)) -> Result<String, u16> {
            let request = Request::builder().method(method).uri(ACTOR_PATH).header(name, value);
            let response = self.router.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
            if !response.status().is_success() {
                return Err(response.status().as_u16());
            }
            Ok(String::from_utf8(to_bytes(response.into_body(), usize::MAX).await.unwrap().into()).unwrap())
        }
    }

    #[tokio::test]
    async fn roles_are_enforced_and_handlers_receive_the_user_name() {
        let server = TestServer::new(&[("ann", Role::Admin), ("vic", Role::Viewer), ("pi", Role::Edge)]);
        for (method, credentials, expected) in [
            ("DELETE", "ann:secret", Ok("ann")),
            ("GET", "vic:secret", Ok("vic")),
            ("DELETE", "vic:secret", Err(403)),
            ("GET", "pi:secret", Err(403)),
            ("GET", "ann:wrong", Err(401)),
            ("GET", "unknown:secret", Err(401)),
        ] {
            let authorization = format!("Basic {}", BASE64_STANDARD.encode(credentials));
            let actual = server.request_actor(method, ("authorization", &authorization)).await;
            assert_eq!(actual, expected.map(str::to_owned), "{method} as {credentials}");
        }
    }

    #[tokio::test]
    async fn loopback_without_users_is_anonymous_but_rejects_other_origins_and_hosts() {
        let server = TestServer::new(&[]);
        assert_eq!(server.request_actor("DELETE", ("host", "localhost:8080")).await.unwrap(), "anonymous");
        for header in
            [("host", "example.com"), ("origin", "http://example.com"), ("sec-fetch-site", "cross-site")]
        {
            assert_eq!(server.request_actor("GET", header).await, Err(403), "{header:?}");
        }
    }

    #[tokio::test]
    async fn container_names_for_the_host_are_trusted_but_not_their_lookalikes() {
        let server = TestServer::new(&[]);
        for host in ["host.docker.internal:8080", "host.containers.internal"] {
            assert_eq!(server.request_actor("GET", ("host", host)).await.unwrap(), "anonymous");
        }
        for host in ["host.docker.internal.example.com", "example.host.docker.internal", "example.internal"] {
            assert_eq!(server.request_actor("GET", ("host", host)).await, Err(403), "{host}");
        }
    }

    #[tokio::test]
    async fn loopback_without_users_refuses_requests_that_a_proxy_relayed() {
        let server = TestServer::new(&[]);
        for header in [("x-forwarded-for", "192.0.2.7"), ("forwarded", "for=192.0.2.7"), ("via", "1.1 proxy")]
        {
            assert_eq!(server.request_actor("GET", header).await, Err(403), "{header:?}");
        }
        for (version, expected_status) in [(Version::HTTP_10, 403), (Version::HTTP_11, 200)] {
            let request = Request::get(ACTOR_PATH).version(version).header(CONNECTION, "close");
            let response = server.router.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
            assert_eq!(response.status(), expected_status, "{version:?}");
        }
    }

    #[tokio::test]
    async fn session_cookie_is_valid_until_it_expires() {
        let server = TestServer::new(&[("ann.lee", Role::Admin)]);
        let request = Request::post(SESSION_PATH).header(CONTENT_TYPE, "application/json");
        let request = request.body(Body::from(r#"{"name":"ann.lee","password":"secret"}"#)).unwrap();
        let response = server.router.clone().oneshot(request).await.unwrap();
        let (cookie, attributes) =
            get_header(response.headers(), SET_COOKIE).unwrap().split_once("; ").unwrap();
        assert_eq!(attributes, "Path=/; Max-Age=2592000; HttpOnly; SameSite=Strict");

        server.clock.step(-400 * DAY);
        let result = server.request_actor("GET", ("cookie", cookie)).await;
        assert_eq!(result, Err(401), "a cookie from a clock that was ahead must not last longer");
        server.clock.step(400 * DAY);

        server.clock.step(SESSION_LIFETIME - DAY);
        assert_eq!(server.request_actor("GET", ("cookie", cookie)).await.unwrap(), "ann.lee");
        server.clock.step(DAY);
        assert_eq!(server.request_actor("GET", ("cookie", cookie)).await, Err(401));
    }
}
