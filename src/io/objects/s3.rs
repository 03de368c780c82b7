//! The client for `s3://`. Its settings come from the `AWS_*` variables, and from the profile that they name.

use std::sync::{Arc, Mutex};

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientOptions, Error as ClientError};

use super::bucket::{Client, TIMEOUTS, Variables, is_plain_http, one_line, retries};
use crate::error::Result;
use crate::threads::lock;

pub const ADVICE: &str =
    "check AWS_ENDPOINT_URL, AWS_REGION and the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";

/// The region in which the server has said that the bucket is, when it turned a request away.
#[derive(Debug, Clone, Default)]
pub struct StatedRegion(Arc<Mutex<Option<String>>>);

impl StatedRegion {
    pub fn get(&self) -> Option<String> {
        lock(&self.0).clone()
    }
}

impl HttpConnector for StatedRegion {
    fn connect(&self, options: &ClientOptions) -> Result<HttpClient, ClientError> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(RegionWatcher { client, region: self.clone() }))
    }
}

/// The client's errors do not keep a reply's headers, so they are looked at on the way.
#[derive(Debug)]
struct RegionWatcher {
    client: HttpClient,
    region: StatedRegion,
}

#[async_trait::async_trait]
impl HttpService for RegionWatcher {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = self.client.execute(request).await?;
        let stated = response.headers().get("x-amz-bucket-region").and_then(|value| value.to_str().ok());
        // It becomes a part of a host's name.
        let is_region = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if let Some(region) = stated.filter(is_region)
            && [301, 400, 403].contains(&response.status().as_u16())
        {
            *lock(&self.region.0) = Some(region.into());
        }
        Ok(response)
    }
}

pub fn client(bucket: &str, settings: &Variables, region: &StatedRegion) -> Result<Arc<dyn Client>> {
    let mut builder = AmazonS3Builder::new().with_retry(retries()).with_http_connector(region.clone());
    for (setting, value) in TIMEOUTS {
        builder = builder.with_config(Setting::Client(setting), value);
    }
    for (name, value) in settings {
        builder = match name.parse() {
            // One of these is a certificate.
            Ok(setting @ Setting::Client(_)) => builder.with_config(setting, value),
            Ok(setting) => builder.with_config(setting, one_line(name, value)?),
            Err(_) => builder,
        };
    }
    if let Some(region) = region.get() {
        builder = builder.with_region(region);
    }
    if let Some(endpoint) =
        [Setting::S3Endpoint, Setting::Endpoint].iter().find_map(|key| builder.get_config_value(key))
    {
        builder = builder.with_allow_http(is_plain_http(&endpoint, "AWS_ENDPOINT_URL")?);
    }
    Ok(Arc::new(builder.with_bucket_name(bucket).build().map_err(|error| err!(Usage, "{error}"))?))
}
