//! A multipart upload, which another run can take over.

use std::sync::Mutex;

use object_store::PutPayload;
use object_store::multipart::PartId;

use super::Key;
use super::bucket::{RETRIES, Service};
use crate::error::Result;
use crate::threads::lock;

/// Nothing shows until it is completed, and dropping it first aborts it.
pub struct Upload {
    key: Key,
    id: Option<String>,
    parts: Mutex<std::collections::BTreeMap<usize, PartId>>,
}

impl Key {
    pub fn start_upload(&self) -> Result<Upload> {
        let id = self.call("start writing", async |store, path| store.create_multipart(path).await)?;
        Ok(Upload { key: self.clone(), id: Some(id), parts: Mutex::default() })
    }

    pub fn resume_upload(&self, sent: Sent) -> Upload {
        let parts = sent.parts.into_iter().map(|content_id| PartId { content_id }).enumerate().collect();
        Upload { key: self.clone(), id: Some(sent.id), parts: Mutex::new(parts) }
    }
}

/// What it takes to complete an upload in another run.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Sent {
    id: String,
    parts: Vec<String>,
}

impl Upload {
    pub fn sent(&self) -> Sent {
        let parts = lock(&self.parts).values().map(|part| part.content_id.clone()).collect();
        Sent { id: self.id.clone().unwrap_or_default(), parts }
    }

    /// Whether it has been neither completed nor aborted. A part of an `unused` index tells, and is never included.
    pub fn is_open(&self, unused: usize) -> bool {
        self.put_part(unused, vec![0]).is_ok() && lock(&self.parts).remove(&unused).is_some()
    }

    pub fn leave_open(mut self) {
        self.id = None;
    }

    pub fn put_part(&self, index: usize, bytes: Vec<u8>) -> Result<()> {
        // An empty file has one empty part in S3, and none in Azure.
        if bytes.is_empty() && self.key.bucket.service == Service::Azure {
            return Ok(());
        }
        let (id, payload) = (self.id.clone().unwrap_or_default(), PutPayload::from(bytes));
        let part = self.key.call("write", async |store, path| {
            // S3 answers a body that stalled with a 400, which the client takes as final.
            for _ in 0..RETRIES {
                match store.put_part(path, &id, index, payload.clone()).await {
                    Err(error) if error.to_string().contains("<Code>RequestTimeout</Code>") => {}
                    outcome => return outcome,
                }
            }
            store.put_part(path, &id, index, payload.clone()).await
        })?;
        lock(&self.parts).insert(index, part);
        Ok(())
    }

    pub fn complete(mut self) -> Result<()> {
        let (id, parts): (_, Vec<_>) =
            (self.id.clone().unwrap_or_default(), lock(&self.parts).values().cloned().collect());
        self.key
            .call("finish writing", async |store, path| store.complete_multipart(path, &id, parts.clone()).await)?;
        self.id = None;
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(id) = self.id.take() {
            drop(self.key.call("abort", async |store, path| store.abort_multipart(path, &id).await));
        }
    }
}
