//! The variables and files by which the hub's own clients are set up.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;

use crate::error::Result;
use crate::io::{Location, local};

#[derive(Clone, PartialEq)]
pub struct Settings {
    pub endpoint: Url,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub is_offline: bool,
    /// How long the server may be silent.
    pub timeout: Duration,
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn path_in(name: &str) -> Option<PathBuf> {
    variable(name).map(|path| local::with_home(&path))
}

impl Settings {
    pub fn read() -> Result<Self> {
        let home = path_in("HF_HOME").unwrap_or(local::cache_folder().join("huggingface"));
        let cache = path_in("HF_HUB_CACHE").or(path_in("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub"));

        let endpoint = Url::parse(&variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()));
        let Some(endpoint) = endpoint.ok().filter(|url| ["http", "https"].contains(&url.scheme())) else {
            return Err(err!(Usage, "HF_ENDPOINT is not a URL").help("write it like https://huggingface.co"));
        };
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
        Ok(Self {
            endpoint,
            token: token(path_in("HF_TOKEN_PATH").unwrap_or(home.join("token")))?,
            cache,
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            timeout: Duration::from_secs(seconds.unwrap_or(30).max(1).into()),
        })
    }
}

fn token(file: PathBuf) -> Result<Option<String>> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let (token, origin) = match variable("HF_TOKEN").or(variable("HUGGING_FACE_HUB_TOKEN")) {
        Some(token) => (token, "HF_TOKEN".into()),
        None if file.is_file() => {
            let file = Location::Local(file);
            (file.read_text(1 << 16)?.trim().to_owned(), file.to_string())
        }
        None => return Ok(None),
    };
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(err!(Usage, "the token in {origin} has a space, or a character that no token has")
            .help("copy it again from the hub's settings"));
    }
    Ok(Some(token).filter(|token| !token.is_empty()))
}
