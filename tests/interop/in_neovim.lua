-- Runs the steps in a JSON file through Neovim's own client, and writes each one's result to another.
local steps, results = vim.json.decode(table.concat(vim.fn.readfile(arg[1]), "\n")), {}

local function client()
  assert(vim.wait(30000, function() return vim.lsp.get_clients({ bufnr = 0 })[1] ~= nil end), "no server attached")
  return vim.lsp.get_clients({ bufnr = 0 })[1]
end

local function request(method, parameters)
  local answer = assert(client():request_sync(method, parameters, 30000, vim.api.nvim_get_current_buf()))
  assert(not answer.err, vim.inspect(answer.err))
  return answer.result
end

local function lines()
  return table.concat(vim.api.nvim_buf_get_lines(0, 0, -1, false), "\n") .. "\n"
end

-- Puts the cursor behind the first occurrence of `text`, less `back` bytes.
local function at(text, back)
  local _, last = lines():find(text, 1, true)
  local before = lines():sub(1, assert(last, text) - back)
  vim.o.virtualedit = "onemore"
  vim.api.nvim_win_set_cursor(0, { select(2, before:gsub("\n", "")) + 1, #before:match("[^\n]*$") })
  return vim.lsp.util.make_position_params(0, client().offset_encoding)
end

local actions = {}

function actions.open(path)
  vim.cmd.edit(vim.fn.fnameescape(path))
  return client().name
end

function actions.type(text)
  vim.api.nvim_buf_set_lines(0, 0, -1, false, vim.split(text:gsub("\n$", ""), "\n"))
  return true
end

-- Waits until there are so many.
function actions.diagnostics(count)
  request("textDocument/hover", at("", 0))
  vim.wait(10000, function() return #vim.diagnostic.get(0) == count end)
  return vim.tbl_map(function(found)
    local text = vim.api.nvim_buf_get_text(0, found.lnum, found.col, found.end_lnum, found.end_col, {})[1]
    return { line = found.lnum + 1, text = text, message = found.message, severity = found.severity, code = found.code }
  end, vim.diagnostic.get(0))
end

function actions.definition(text)
  return vim.tbl_map(function(place)
    return { file = place.filename, line = place.text }
  end, vim.lsp.util.locations_to_items(request("textDocument/definition", at(text, 1)), client().offset_encoding))
end

function actions.hover(text)
  local found = request("textDocument/hover", at(text, 1))
  return found and found.contents.value or ""
end

function actions.complete(text)
  return vim.tbl_map(function(item) return item.label end, request("textDocument/completion", at(text, 0)))
end

function actions.format()
  vim.lsp.buf.format({ timeout_ms = 30000 })
  return lines()
end

for _, step in ipairs(steps) do
  table.insert(results, actions[step[1]](step[2]))
end
vim.fn.writefile({ vim.json.encode(results) }, arg[2])
