// Runs before the first paint, so a chosen theme never flashes the other one.
{
  const root = document.documentElement;
  // The admin keeps its theme under the same key, and writes "auto" there.
  if (["light", "dark"].includes(localStorage.theme)) root.dataset.theme = localStorage.theme;

  addEventListener("click", ({ target }) => {
    if (target.id !== "theme") return;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.dataset.theme = localStorage.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  });
}
