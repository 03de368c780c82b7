//! The language server. This file speaks the protocol, and the others answer from a [`Document`].

mod completion;
mod diagnostics;
mod document;
mod hover;
mod places;
mod reference;
mod sample;
mod symbols;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use gen_lsp_types as lsp;
use lsp_server::{Connection, ErrorCode, Message, Notification, Request, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Result, SourceFile};
use crate::{syntax, text};
use document::Document;

/// Serves one editor on stdin and stdout, until it says to exit or goes away.
pub fn serve(folders: &[PathBuf]) -> Result<()> {
    let (connection, threads) = Connection::stdio();
    let outcome = Server::start(&connection, folders).and_then(Server::run);
    drop(connection);
    // After a failure the reader may still be waiting for input.
    outcome.and_then(|()| threads.join().map_err(broken))
}

fn broken(error: impl std::fmt::Display) -> crate::Error {
    err!(Io, "the talk with the editor failed: {error}").help("an editor starts `mapc lsp`; see docs/editors.md")
}

struct Server<'a> {
    connection: &'a Connection,
    folders: &'a [PathBuf],
    /// The editor's setting, for the maps that name no sample themselves.
    sample: Option<String>,
    /// The open files as the editor has them, by [`places::name_of`].
    texts: HashMap<String, String>,
    uris: HashMap<String, lsp::Uri>,
    analysed: HashMap<String, Document>,
    /// The files whose diagnostics are out of date.
    stale: BTreeSet<String>,
}

impl<'a> Server<'a> {
    fn start(connection: &'a Connection, folders: &'a [PathBuf]) -> Result<Self> {
        let (id, parameters) = connection.initialize_start().map_err(broken)?;
        let capabilities = json!({
            "textDocumentSync": {"openClose": true, "change": lsp::TextDocumentSyncKind::Full, "save": true},
            "definitionProvider": true,
            "hoverProvider": true,
            "documentFormattingProvider": true,
            "completionProvider": {"triggerCharacters": [".", "$", "(", "\""]},
        });
        let about = json!({"name": "mapc", "version": env!("CARGO_PKG_VERSION")});
        connection.initialize_finish(id, json!({"capabilities": capabilities, "serverInfo": about})).map_err(broken)?;
        let sample = parameters["initializationOptions"]["sample"].as_str().filter(|text| !text.trim().is_empty());
        Ok(Self {
            connection,
            folders,
            sample: sample.map(String::from),
            texts: HashMap::new(),
            uris: HashMap::new(),
            analysed: HashMap::new(),
            stale: BTreeSet::new(),
        })
    }

    fn run(mut self) -> Result<()> {
        loop {
            // Keystrokes that are waiting come first, so that only the latest text is checked.
            if self.connection.receiver.is_empty()
                && let Some(name) = self.stale.pop_first()
            {
                let found = self.document(&name).map(diagnostics::of).unwrap_or_default();
                self.publish(&name, found)?;
                continue;
            }
            match self.connection.receiver.recv() {
                Ok(Message::Request(request)) => {
                    if self.connection.handle_shutdown(&request).map_err(broken)? {
                        return Ok(());
                    }
                    let response = self.respond(request);
                    self.send(response)?;
                }
                Ok(Message::Notification(notification)) => self.take_note(notification)?,
                Ok(Message::Response(_)) => {}
                Err(_) => return Ok(()),
            }
        }
    }

    fn send(&self, message: impl Into<Message>) -> Result<()> {
        self.connection.sender.send(message.into()).map_err(broken)
    }

    fn publish(&self, name: &str, diagnostics: Vec<lsp::Diagnostic>) -> Result<()> {
        let Some(uri) = self.uris.get(name).cloned() else { return Ok(()) };
        let parameters = lsp::PublishDiagnosticsParams { uri, version: None, diagnostics };
        self.send(Notification::new("textDocument/publishDiagnostics".into(), parameters))
    }

    fn document(&mut self, name: &str) -> Option<&Document> {
        if !self.analysed.contains_key(name) && self.texts.contains_key(name) {
            let document = Document::new(name, &self.texts, self.folders, self.sample.as_deref());
            self.analysed.insert(name.into(), document);
        }
        self.analysed.get(name)
    }

    /// A notification has no answer, so one that cannot be read is passed over.
    fn take_note(&mut self, Notification { method, params }: Notification) -> Result<()> {
        let uri = read::<lsp::Uri>(&params["textDocument"]["uri"]).ok();
        let name = uri.as_ref().map(places::name_of).unwrap_or_default();
        match (method.as_str(), uri) {
            ("textDocument/didOpen", Some(uri)) => {
                self.uris.insert(name.clone(), uri);
                self.set_text(name, &params["textDocument"]["text"]);
            }
            ("textDocument/didChange", Some(_)) => {
                for change in params["contentChanges"].as_array().into_iter().flatten() {
                    self.set_text(name.clone(), &change["text"]);
                }
            }
            ("textDocument/didClose", Some(_)) => {
                self.publish(&name, vec![])?;
                self.texts.remove(&name);
                self.uris.remove(&name);
            }
            ("textDocument/didSave" | "workspace/didChangeWatchedFiles", _) => {}
            _ => return Ok(()),
        }
        // Any open file may import the one that has changed.
        self.analysed.clear();
        self.stale = self.texts.keys().cloned().collect();
        Ok(())
    }

    fn set_text(&mut self, name: String, given: &Value) {
        if let Some(given) = given.as_str() {
            self.texts.insert(name, text::decode(given.as_bytes()).0);
        }
    }

    fn respond(&mut self, Request { id, method, params }: Request) -> Response {
        let answer = match method.as_str() {
            "textDocument/definition" => {
                self.at_cursor(&params, |document, at| json!(symbols::locations(document, at)))
            }
            "textDocument/hover" => self.at_cursor(&params, |document, at| json!(hover::at(document, at))),
            "textDocument/completion" => self.at_cursor(&params, |document, at| json!(completion::at(document, at))),
            "textDocument/formatting" => {
                read(&params["textDocument"]["uri"]).map(|uri| json!(self.format(&places::name_of(&uri))))
            }
            _ => return Response::new_err(id, ErrorCode::MethodNotFound as i32, format!("mapc has no {method}")),
        };
        match answer {
            Ok(answer) => Response::new_ok(id, answer),
            Err(error) => Response::new_err(id, ErrorCode::InvalidParams as i32, error.to_string()),
        }
    }

    fn at_cursor(&mut self, params: &Value, answer: impl Fn(&Document, usize) -> Value) -> serde_json::Result<Value> {
        let place: lsp::TextDocumentPositionParams = read(params)?;
        let Some(document) = self.document(&places::name_of(&place.text_document.uri)) else { return Ok(Value::Null) };
        Ok(answer(document, places::offset(&document.text, place.position)))
    }

    /// Nothing, for a file that does not parse. Its diagnostics say why.
    fn format(&self, name: &str) -> Option<Vec<lsp::TextEdit>> {
        let old = self.texts.get(name)?;
        let new_text = syntax::format(&Arc::new(SourceFile::new(name, old))).ok()?;
        let edit = lsp::TextEdit { range: places::range(old, 0..old.len()), new_text };
        Some(if edit.new_text == *old { vec![] } else { vec![edit] })
    }
}

fn read<T: DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
    T::deserialize(value)
}
