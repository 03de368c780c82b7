// Starts `mapc lsp`, and starts it again when the settings change.
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

async function start() {
  const settings = vscode.workspace.getConfiguration("mapc");
  const command = settings.get("command");
  const args = ["lsp", ...settings.get("maps").flatMap((folder) => ["--maps", folder])];
  client = new LanguageClient("mapc", "mapc", { command, args }, {
    documentSelector: [{ language: "mapc" }],
    initializationOptions: { sample: settings.get("sample") },
  });
  try {
    await client.start();
  } catch {
    vscode.window.showErrorMessage(`Cannot run "${command} lsp". Install mapc, or set mapc.command to its path.`);
  }
}

async function deactivate() {
  if (client?.isRunning()) {
    await client.stop();
  }
}

async function activate(context) {
  const restart = async (change) => {
    if (change.affectsConfiguration("mapc")) {
      await deactivate();
      await start();
    }
  };
  context.subscriptions.push(vscode.workspace.onDidChangeConfiguration(restart));
  await start();
}

module.exports = { activate, deactivate };
