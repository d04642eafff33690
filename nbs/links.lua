-- Mends the links that nbdev writes for a project that has no public address yet.
function Link(link)
  -- With no git_url in settings.ini, a "source" link leads nowhere.
  if link.target:match("^/*blob/") then
    return {}
  end
  -- A word in backticks, such as `compare`, seldom means the older function of that name.
  if link.target:match("api/older/[%w_]+%.html#") and #link.content == 1 and link.content[1].t == "Code" then
    return link.content
  end
  -- README.md is read in the repository, where a page is a notebook under nbs/.
  if quarto.doc.is_format("gfm") and not link.target:match("^%a+:") then
    local page = link.target:match("^[./]*(.-)%.ipynb") or link.target:match("^[./]*(.-)%.html")
    link.target = page and ("nbs/" .. page .. ".ipynb") or link.target
    return link
  end
end

function Image(image)
  if quarto.doc.is_format("gfm") then
    image.src = "nbs/" .. image.src
    return image
  end
end
