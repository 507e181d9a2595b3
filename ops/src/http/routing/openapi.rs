//! Serves `/v1/openapi.json`.
//!
//! Each handler describes itself with `#[utoipa::path]`, and `routes` collects those descriptions.
//! This module adds what they share: the title, the bearer token, the parameters in paths, and the
//! error answer. The result is built once, and never changes while the process runs.

use std::sync::LazyLock;

use axum::Json;
use utoipa::openapi::path::{ParameterBuilder, ParameterIn};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, Required, ResponseBuilder};
use utoipa::{PartialSchema, ToSchema};

use crate::schema::ProblemBody;

/// The name and description of each parameter that can stand in a path.
const PATH_PARAMETERS: [(&str, &str); 4] = [
    (
        "stream",
        "`NAME@HOST`, or `NAME` at the default host. A `/` in it may be percent-encoded or not.",
    ),
    ("id", "A delta's id, as in `Tidepost-Receipt`."),
    ("role", "A plain name: ASCII letters, digits, `-`, `_` and `.`."),
    ("member", "A worker's plain name."),
];

/// Carries the part of the description that belongs to no route.
#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "Tidepost",
        description = "Append-only streams, replicated between independent servers. `/v1/stream` speaks the Durable Streams protocol. `/v1/admin` takes only the token in `admin.token`.",
    ),
    components(schemas(ProblemBody)),
    security(("token" = [])),
)]
struct Outline;

/// The description before any route has been added.
pub(crate) fn outline() -> OpenApi {
    <Outline as utoipa::OpenApi>::openapi()
}

/// Adds the token, the parameters in paths and the errors, and writes paths as OpenAPI does.
fn completed(mut api: OpenApi) -> OpenApi {
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("token", token);
    let problem = ResponseBuilder::new()
        .description("An error, whose `detail` gives the cause and the remedy")
        .content(
            "application/problem+json",
            Content::new(Some(Ref::from_schema_name(ProblemBody::name()))),
        )
        .build();
    for (path, mut item) in std::mem::take(&mut api.paths.paths) {
        let path = path.replace("{*", "{");
        for (name, meaning) in
            PATH_PARAMETERS.iter().filter(|(name, _)| path.contains(&format!("{{{name}}}")))
        {
            let parameter = ParameterBuilder::new()
                .name(*name)
                .parameter_in(ParameterIn::Path)
                .required(Required::True);
            let parameter =
                parameter.description(Some(*meaning)).schema(Some(String::schema())).build();
            item.parameters.get_or_insert_default().push(parameter.into());
        }
        let operations = [
            &mut item.get,
            &mut item.head,
            &mut item.put,
            &mut item.post,
            &mut item.patch,
            &mut item.delete,
        ];
        for operation in operations.into_iter().flatten() {
            operation.responses.responses.insert("default".into(), problem.clone().into());
        }
        api.paths.paths.insert(path, item);
    }
    api
}

/// Describe this API.
#[utoipa::path(get, path = "/v1/openapi.json", operation_id = "describeApi", responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
pub(crate) async fn get() -> Json<&'static OpenApi> {
    static API: LazyLock<OpenApi> =
        LazyLock::new(|| completed(super::routes::described_routes().into_openapi()));
    Json(&API)
}
