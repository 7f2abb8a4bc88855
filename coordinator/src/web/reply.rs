//! Builds responses, in the form that the client asked for.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use fleet_report::html::served;
use http_body_util::Full;
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{self, HeaderName, HeaderValue};
use serde::Serialize;
use serde_json::json;
use tonic::{Code, Status};

pub(super) type Response = hyper::Response<Full<Bytes>>;

const HTML: &str = "text/html; charset=utf-8";
const JSON: &str = "application/json";

/// How the client wants its answer.
#[derive(Clone, Copy)]
pub(super) struct Reply {
    pub gzip: bool,
    /// It asked for a page's JSON, and not for the page.
    pub json: bool,
}

impl Reply {
    /// A large fleet's page is tens of MiB. It is compressed here, on the thread that made it and
    /// before the next one is begun, so that a slow client holds only the compressed bytes.
    pub(super) fn ok(
        self,
        content_type: &str,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Response> {
        if !self.gzip {
            let mut body = Vec::new();
            write(&mut body)?;
            return Ok(response(content_type, body));
        }
        let mut out = io::BufWriter::new(GzEncoder::new(Vec::new(), Compression::fast()));
        write(&mut out)?;
        let encoder = out.into_inner().map_err(|error| error.into_error())?;
        let mut response = response(content_type, encoder.finish()?);
        set_header(&mut response, header::CONTENT_ENCODING, "gzip");
        Ok(response)
    }

    pub(super) fn text(self, content_type: &str, text: &str) -> io::Result<Response> {
        self.ok(content_type, |out| out.write_all(text.as_bytes()))
    }

    pub(super) fn html(self, page: &str) -> io::Result<Response> {
        self.text(HTML, page)
    }

    pub(super) fn json(self, value: &impl Serialize) -> io::Result<Response> {
        self.ok(JSON, |out| Ok(serde_json::to_writer(out, value)?))
    }

    /// A value as JSON, or the page that `page` makes of it.
    pub(super) fn either<T: Serialize>(
        self,
        value: &T,
        page: impl FnOnce(&T) -> io::Result<String>,
    ) -> io::Result<Response> {
        if self.json {
            self.json(value)
        } else {
            self.html(&page(value)?)
        }
    }

    /// The answer that says why a request was refused or failed.
    pub(super) fn problem(self, error: &Status) -> Response {
        let status = match error.code() {
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::InvalidArgument if self.json => StatusCode::BAD_REQUEST,
            Code::NotFound | Code::InvalidArgument => StatusCode::NOT_FOUND,
            Code::Unimplemented => StatusCode::METHOD_NOT_ALLOWED,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        let mut response = if self.json {
            let body = json!({"status": status.as_u16(), "error": error.message()});
            response(JSON, body.to_string())
        } else {
            response(HTML, served::problem(&status.to_string(), error.message()))
        };
        *response.status_mut() = status;
        if status == StatusCode::UNAUTHORIZED {
            set_header(
                &mut response,
                header::WWW_AUTHENTICATE,
                "Basic realm=\"fleetctl\"",
            );
        } else if status == StatusCode::METHOD_NOT_ALLOWED {
            set_header(&mut response, header::ALLOW, "GET, HEAD");
        }
        response
    }
}

fn response(content_type: &str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    set_header(&mut response, header::CONTENT_TYPE, content_type);
    response
}

/// Every value is our own and is plain ASCII, so none is refused.
pub(super) fn set_header(response: &mut Response, name: HeaderName, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().insert(name, value);
    }
}
