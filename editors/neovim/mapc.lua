-- For Neovim 0.11 or later. Put this in your init.lua, or in a file under plugin/.
vim.filetype.add({ extension = { map = "mapc" } })
vim.lsp.config("mapc", { cmd = { "mapc", "lsp" }, filetypes = { "mapc" }, root_markers = { ".git" } })
vim.lsp.enable("mapc")
