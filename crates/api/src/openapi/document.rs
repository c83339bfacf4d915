//! Assembles the OpenAPI document.

use utoipa::{
    PartialSchema,
    openapi::{
        ComponentsBuilder, Content, HttpMethod, Info, OpenApi, OpenApiBuilder, Paths, RefOr, Required,
        ResponseBuilder, Schema,
        path::{Operation, OperationBuilder, Parameter},
        request_body::RequestBodyBuilder,
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};

use super::schema_registry::SchemaRegistry;
use crate::{external_schemas, responses::ErrorResponse};

pub(crate) const DOCUMENT_PATH: &str = "/api/v1/openapi.json";

const JSON_MEDIA_TYPE: &str = "application/json";
const SECURITY_SCHEME_NAME: &str = "login";

/// The schema of a successful response, for each of its media types.
pub(crate) struct ResponseContent(Vec<(&'static str, RefOr<Schema>)>);

impl ResponseContent {
    pub fn json(schema: RefOr<Schema>) -> ResponseContent {
        ResponseContent(vec![(JSON_MEDIA_TYPE, schema)])
    }

    pub fn text(media_type: &'static str) -> ResponseContent {
        ResponseContent(Vec::new()).with_text(media_type)
    }

    pub fn with_text(mut self, media_type: &'static str) -> ResponseContent {
        self.0.push((media_type, String::schema()));
        self
    }
}

/// The description of one method of one path.
pub(crate) struct Endpoint {
    method: HttpMethod,
    pub path: String,
    summary: &'static str,
    pub parameters: Vec<Parameter>,
    request_body: Option<RefOr<Schema>>,
    response: ResponseContent,
}

impl Endpoint {
    pub fn new(
        method: HttpMethod,
        path: impl Into<String>,
        summary: &'static str,
        response: ResponseContent,
    ) -> Endpoint {
        Endpoint { method, path: path.into(), summary, parameters: Vec::new(), request_body: None, response }
    }

    fn to_operation(&self, error_schema: &RefOr<Schema>) -> Operation {
        let to_content = |schema: &RefOr<Schema>| Content::new(Some(schema.clone()));
        let success = self.response.0.iter().fold(
            ResponseBuilder::new().description("Success. Times and durations are in milliseconds."),
            |response, (media_type, schema)| response.content(*media_type, to_content(schema)),
        );
        let failure =
            ResponseBuilder::new().description("Failure").content(JSON_MEDIA_TYPE, to_content(error_schema));
        let request_body = self.request_body.as_ref().map(|schema| {
            RequestBodyBuilder::new()
                .content(JSON_MEDIA_TYPE, to_content(schema))
                .required(Some(Required::True))
                .build()
        });
        OperationBuilder::new()
            .summary(Some(self.summary))
            .parameters(Some(self.parameters.clone()))
            .request_body(request_body)
            .response("200", success)
            .response("default", failure)
            .build()
    }
}

pub(crate) fn build_document(mut endpoints: Vec<Endpoint>, mut schemas: SchemaRegistry) -> OpenApi {
    endpoints.extend(list_infrastructure_endpoints(&mut schemas));
    let error_schema = schemas.register::<ErrorResponse>();
    let mut paths = Paths::new();
    for endpoint in endpoints {
        paths.add_path_operation(
            &endpoint.path,
            vec![endpoint.method.clone()],
            endpoint.to_operation(&error_schema),
        );
    }
    let components = ComponentsBuilder::new()
        .schemas_from_iter(schemas.into_schemas())
        .security_scheme(SECURITY_SCHEME_NAME, SecurityScheme::Http(Http::new(HttpAuthScheme::Basic)))
        .build();
    // The empty requirement states that a server may allow anonymous access.
    let security = [SecurityRequirement::default(), SecurityRequirement::new(SECURITY_SCHEME_NAME, [""; 0])];
    OpenApiBuilder::new()
        .info(Info::new("Tidemill", env!("CARGO_PKG_VERSION")))
        .paths(paths)
        .components(Some(components))
        .security(Some(security))
        .build()
}

/// Describes the document's own path, and the paths that `tidemill_service` adds to the router.
fn list_infrastructure_endpoints(schemas: &mut SchemaRegistry) -> [Endpoint; 7] {
    use HttpMethod::{Delete, Get, Post};
    const SESSION_PATH: &str = "/api/v1/session";
    let document = ResponseContent::json(schemas.register::<external_schemas::OpenApiDocument>());
    let session = ResponseContent::json(schemas.register::<external_schemas::Session>());
    let session_user = schemas.register::<external_schemas::SessionUser>();
    let metrics = ResponseContent::text("application/openmetrics-text");
    [
        Endpoint::new(Get, DOCUMENT_PATH, "Get this document", document),
        Endpoint::new(Get, SESSION_PATH, "Get the current session", session),
        Endpoint {
            request_body: Some(schemas.register::<external_schemas::Credentials>()),
            ..Endpoint::new(Post, SESSION_PATH, "Log in", ResponseContent::json(session_user.clone()))
        },
        Endpoint::new(Delete, SESSION_PATH, "Log out", ResponseContent::json(session_user)),
        Endpoint::new(
            Get,
            "/healthz",
            "Check that the process is running",
            ResponseContent::text("text/plain"),
        ),
        Endpoint::new(Get, "/readyz", "Check that the process is ready", ResponseContent::text("text/plain")),
        Endpoint::new(Get, "/metrics", "Get the metrics of the process", metrics),
    ]
}
