// Dropping a job on either step; on the second, help with sweeps and a way to the first fault.
const file = document.getElementById("job");
const form = document.getElementById("settings");

// Dragged text is left to the field that it is dropped on.
const hasFiles = (event) => event.dataTransfer.types.includes("Files");
addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
addEventListener("drop", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  file.files = event.dataTransfer.files;
  file.form.requestSubmit();
});
// After Back the field would still hold its file, and choosing that one again would be no change.
addEventListener("pageshow", () => (file.value = ""));

if (form) {
  const { sweep, backend } = form.elements;
  document.getElementById("add-sweep").onchange = ({ target }) => {
    const field = form.elements[`params.${target.value}`] ?? form.elements[target.value];
    sweep.value = `${sweep.value.trim()}\n${target.value} = ${field.value && `${field.value}, `}`.trimStart();
    target.value = "";
    sweep.focus();
  };

  const renting = form.querySelector("[data-group=Renting]");
  const showRenting = () => {
    renting.hidden = backend.value !== "vast" && !renting.querySelector("[aria-invalid]");
    renting.open = true;
  };
  backend.addEventListener("change", showRenting);
  showRenting();
  form.querySelector("[aria-invalid]")?.focus();
}
