//! The client for `az://`. Its settings come from the `AZURE_*` variables.

use std::sync::Arc;

use object_store::azure::{AzureConfigKey as Setting, MicrosoftAzureBuilder};

use super::bucket::{Client, TIMEOUTS, Variables, is_plain_http, one_line, retries};
use crate::error::Result;

pub const ADVICE: &str = "check AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME, \
                          AZURE_STORAGE_ACCOUNT_KEY and AZURE_STORAGE_ENDPOINT";

pub fn client(container: &str, given: &Variables) -> Result<Arc<dyn Client>> {
    let mut builder = MicrosoftAzureBuilder::new().with_retry(retries());
    for (setting, value) in TIMEOUTS {
        builder = builder.with_config(Setting::Client(setting), value);
    }
    for (name, value) in given {
        // The first two are the names in Azure's own command.
        let setting = match name.as_str() {
            "azure_storage_account" => Some(Setting::AccountName),
            "azure_storage_key" => Some(Setting::AccessKey),
            name => name.parse().ok(),
        };
        builder = match setting {
            // One of these is a certificate.
            Some(setting @ Setting::Client(_)) => builder.with_config(setting, value),
            Some(setting) => builder.with_config(setting, one_line(name, value)?),
            None => builder,
        };
    }
    if let Some(connection) = given.get("azure_storage_connection_string") {
        builder = with_connection_string(builder, connection)?;
    }
    if let Some(endpoint) = builder.get_config_value(&Setting::Endpoint) {
        builder = builder.with_allow_http(is_plain_http(&endpoint, "AZURE_STORAGE_ENDPOINT")?);
        builder = builder.with_endpoint(endpoint.trim_end_matches('/').into());
        // The client asks for an account, though only a key is used with its name.
        if [Setting::AccountName, Setting::AccessKey].iter().all(|setting| builder.get_config_value(setting).is_none())
        {
            builder = builder.with_account("unnamed");
        }
    }
    let store = builder.with_container_name(container).build();
    Ok(Arc::new(store.map_err(|error| err!(Usage, "{error}").help(ADVICE))?))
}

/// It has the form `AccountName=...;AccountKey=...`.
fn with_connection_string(mut builder: MicrosoftAzureBuilder, text: &str) -> Result<MicrosoftAzureBuilder> {
    let field = |wanted: &str| {
        let mut fields = text.split(';').filter_map(|field| field.trim().split_once('='));
        fields.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
    };
    if let Some((account, suffix)) = field("AccountName").zip(field("EndpointSuffix")) {
        builder = builder.with_endpoint(format!("https://{account}.blob.{suffix}"));
    }
    for (name, setting) in [
        ("AccountName", Setting::AccountName),
        ("AccountKey", Setting::AccessKey),
        ("SharedAccessSignature", Setting::SasKey),
        ("BlobEndpoint", Setting::Endpoint),
        ("UseDevelopmentStorage", Setting::UseEmulator),
    ] {
        if let Some(value) = field(name) {
            builder = builder.with_config(setting, one_line(name, value)?);
        }
    }
    Ok(builder)
}
