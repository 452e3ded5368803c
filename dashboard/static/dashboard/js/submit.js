// Dropping a job on the first step; on the second, help with sweeps and a way to the first fault.
const upload = document.getElementById("upload");
const form = document.getElementById("settings");

if (upload) {
  addEventListener("dragover", (event) => event.preventDefault());
  addEventListener("drop", (event) => {
    event.preventDefault();
    upload.elements.job.files = event.dataTransfer.files;
    upload.requestSubmit();
  });
}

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
