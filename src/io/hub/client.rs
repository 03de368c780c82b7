//! Requests to the hub: who gets the token, what is tried again, and what a refusal means.

use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::{LOCATION, RANGE};
use reqwest::{Method, StatusCode, Url};

use super::settings::Settings;
use crate::error::{Error, Result};

pub const ATTEMPTS: u32 = 6;
const REDIRECTS: usize = 10;
/// The most that one request waits in all. Beyond it, the user had better be told.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

pub struct Client {
    http: reqwest::blocking::Client,
    settings: Settings,
}

pub fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// Where a reply sends its reader on to.
pub fn redirection(response: &Response) -> Option<Url> {
    let location = header(response, LOCATION.as_str()).filter(|_| response.status().is_redirection())?;
    response.url().join(location).ok()
}

/// Whether the same request may succeed later.
pub fn is_passing(status: StatusCode) -> bool {
    status.is_server_error() || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
}

pub fn pause(attempt: u32) -> Duration {
    Duration::from_millis(100 << attempt)
}

/// The pause that a reply asks for. The hub's own header reads like `"resolvers";r=0;t=42`.
fn asked_wait(response: &Response) -> Option<Duration> {
    // That header is on every reply, and means something only once the limit is reached.
    let limit = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS);
    let of_limit = || limit?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let seconds: u32 = header(response, "retry-after").or_else(of_limit)?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds.into()))
}

impl Client {
    pub fn new(settings: &Settings) -> Result<Self> {
        // Over HTTP/2, all ranges would share one connection's speed.
        let http = reqwest::blocking::Client::builder()
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("mapc/", env!("CARGO_PKG_VERSION")))
            .timeout(settings.timeout)
            .build();
        let http = http.map_err(|error| err!(Io, "cannot start the hub's client: {}", causes(error)))?;
        Ok(Self { http, settings: settings.clone() })
    }

    /// The hub's URL with these further segments, each of which is escaped.
    pub fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.settings.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    pub fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.settings.endpoint.origin()
    }

    /// The last reply after redirects. A `HEAD` stops at one that leaves the hub, since that has the file's facts.
    pub fn send(&self, method: &Method, url: &Url, range: Option<&str>) -> Result<Response> {
        let mut url = url.clone();
        for _ in 0..REDIRECTS {
            let response = self.send_patiently(method, &url, range)?;
            let Some(next) = redirection(&response) else { return Ok(response) };
            if url.scheme() == "https" && next.scheme() != "https" {
                return Err(err!(Io, "{} redirects to a connection that is not encrypted", host(&url))
                    .help("check HF_ENDPOINT"));
            }
            if method == Method::HEAD && header(&response, "x-linked-size").is_some() && !self.is_hub(&next) {
                return Ok(response);
            }
            url = next;
        }
        Err(err!(Io, "{} redirects more than {REDIRECTS} times", host(&url)).help("check HF_ENDPOINT"))
    }

    fn send_patiently(&self, method: &Method, url: &Url, range: Option<&str>) -> Result<Response> {
        let (mut attempt, mut patience) = (0, LONGEST_WAIT);
        loop {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(token) = &self.settings.token
                && self.is_hub(url)
            {
                request = request.bearer_auth(token);
            }
            if let Some(range) = range {
                request = request.header(RANGE, range);
            }
            let outcome = match request.send() {
                Ok(reply) if !is_passing(reply.status()) => return Ok(reply),
                failure => failure,
            };
            let wait = outcome.as_ref().ok().and_then(asked_wait).unwrap_or(pause(attempt));
            attempt += 1;
            if attempt == ATTEMPTS || wait > patience {
                return outcome.map_err(|error| {
                    err!(Io, "cannot reach {}: {}", host(url), causes(error)).help(
                        "check the network, HTTPS_PROXY and HF_ENDPOINT; HF_HUB_OFFLINE=1 uses the local cache alone",
                    )
                });
            }
            patience -= wait;
            std::thread::sleep(wait);
        }
    }

    /// Why a request about `model` has failed. No text of the server's goes in, since that may repeat the token.
    pub fn refusal(&self, response: &Response, model: &str, revision: &str) -> Error {
        let (status, has_token) = (response.status(), self.settings.token.is_some());
        let log_in = if has_token {
            "see that the token in HF_TOKEN, or that of `hf auth login`, is valid and may read it"
        } else {
            "set HF_TOKEN, or run `hf auth login`"
        };
        let said = header(response, "x-error-message").unwrap_or_default();
        match (header(response, "x-error-code").unwrap_or_default(), status) {
            (_, StatusCode::TOO_MANY_REQUESTS) => {
                let wait = asked_wait(response).map_or("some minutes".into(), |wait| format!("{} s", wait.as_secs()));
                let more = if has_token { "" } else { "; the limit is higher with a token in HF_TOKEN" };
                err!(Io, "the hub's rate limit has been reached").help(format!("run again in {wait}{more}"))
            }
            ("GatedRepo", _) => err!(Io, "{model} is gated, and you have no access to it")
                .help(format!("accept its terms on its page on the hub, and {log_in}")),
            ("RevisionNotFound", _) => {
                err!(Io, "{model} has no revision `{revision}`").help("after the @ comes a branch, a tag or a commit")
            }
            ("EntryNotFound", _) => err!(Io, "the hub lists this file, and does not have it").help("check HF_ENDPOINT"),
            ("EgressLimitReached", _) => {
                err!(Io, "the hub's limit on downloads has been reached").help("see your account's usage on the hub")
            }
            _ if said.starts_with("Invalid credentials in Authorization header") => {
                err!(Io, "the hub does not accept the token")
                    .help("it may be revoked; renew HF_TOKEN, or run `hf auth login`")
            }
            _ if said.starts_with("Access to this resource is disabled") => {
                err!(Io, "{model} has been disabled on the hub").help("see its page there")
            }
            (_, StatusCode::UNAUTHORIZED | StatusCode::NOT_FOUND) if self.is_hub(response.url()) => {
                err!(Io, "the model {model} was not found on the hub, or is private")
                    .help(format!("check the name; for a private model, {log_in}"))
            }
            (_, StatusCode::FORBIDDEN) if self.is_hub(response.url()) => {
                err!(Io, "the hub denies access to {model}").help(log_in)
            }
            _ => err!(Io, "{} answers {status}", host(response.url())).help("run again later, or check HF_ENDPOINT"),
        }
    }
}

/// All that a message says of a URL, whose other parts may hold a password or a signature.
pub fn host(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn causes(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}
