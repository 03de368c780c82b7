//! What the profile in `AWS_PROFILE` sets. Without it, the client would go on as the machine's own role.

use std::collections::HashMap;

use configparser::ini::Ini;

use super::bucket::Variables;
use crate::error::{Diagnostic, Result};
use crate::io::{Location, local};
use crate::limits;

const KEYS: [&str; 3] = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
/// Ways to credentials that need another service or program.
const INDIRECT: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "credential_process"];
const EXPORT: &str = "run `eval \"$(aws configure export-credentials --format env)\"`, or unset AWS_PROFILE";

/// Fills in the variables that are not `given`. It warns of a profile that is not there and not needed.
pub fn complete(given: &mut Variables) -> Result<Option<Diagnostic>> {
    let Some(name) = given.get("aws_profile") else { return Ok(None) };
    let is_in_config = |header: &str| match header.strip_prefix("profile ") {
        Some(own) => own.trim().trim_matches(['"', '\'']) == name,
        None => header == "default" && name == "default",
    };
    let mut profile = section(given, "aws_config_file", "config", is_in_config)?;
    profile.extend(section(given, "aws_shared_credentials_file", "credentials", |header| header == name)?);

    let warning =
        err!(Usage, "AWS_PROFILE names `{name}`, which is in none of AWS's files, so only the variables count");
    let warning = profile.is_empty().then(|| warning.into_warning());
    let has_any = |names: &[&str]| names.iter().any(|name| given.contains_key(*name));
    let mut settings = Variables::new();
    if !has_any(&["aws_access_key_id", "aws_skip_signature"]) {
        if let Some(way) = INDIRECT.iter().find(|way| profile.contains_key(**way)) {
            return Err(err!(Usage, "AWS_PROFILE names `{name}`, whose {way} mapc does not follow").help(EXPORT));
        }
        if !KEYS[..2].iter().all(|key| profile.contains_key(*key)) {
            return Err(err!(Usage, "AWS_PROFILE names `{name}`, and no such profile has keys").help(EXPORT));
        }
        settings.extend(KEYS.iter().filter_map(|key| profile.remove_entry(*key)));
    }
    if !has_any(&["aws_region", "aws_default_region"]) {
        settings.extend(profile.remove("region").map(|region| ("aws_region".into(), region)));
    }
    if !has_any(&["aws_endpoint", "aws_endpoint_url", "aws_endpoint_url_s3"]) {
        if profile.contains_key("services") {
            return Err(err!(Usage, "AWS_PROFILE names `{name}`, whose `services` section mapc does not read")
                .help("put the endpoint for S3 in AWS_ENDPOINT_URL"));
        }
        settings.extend(profile.remove("endpoint_url").map(|url| ("aws_endpoint_url".into(), url)));
    }
    // A token belongs to the keys that it was issued with.
    if settings.contains_key(KEYS[0]) {
        given.retain(|name, _| !["aws_session_token", "aws_token"].contains(&name.as_str()));
    }
    given.extend(settings);
    Ok(warning)
}

/// A section of the file that `variable` names, or else of the one in `~/.aws`.
fn section(
    given: &Variables,
    variable: &str,
    usual: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<HashMap<String, String>> {
    let usual = || Some(std::env::home_dir()?.join(".aws").join(usual));
    let Some(path) =
        given.get(variable).map(|path| local::with_home(path)).or_else(usual).filter(|path| path.is_file())
    else {
        return Ok(HashMap::new());
    };
    let file = Location::Local(path);
    // Indented lines are the settings of one service, and not the profile's own.
    let mut parser = Ini::new_cs();
    parser.set_multiline(true);
    let sections = parser
        .read(file.read_text(limits::CONFIG_BYTES)?)
        .map_err(|cause| err!(Usage, "cannot read {file} for AWS_PROFILE: {cause}").help(EXPORT))?;
    let fields = sections.into_iter().filter(|(header, _)| is_wanted(header)).flat_map(|(_, fields)| fields);
    Ok(fields.filter_map(|(key, value)| Some((key.to_lowercase(), value?))).collect())
}
