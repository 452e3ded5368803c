/** Whether the user is at the end of a scrolling log, and so wants to see what comes next. */
export const atEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 30;

export function element(className, ...children) {
  const made = Object.assign(document.createElement("div"), { className });
  made.append(...children);
  return made;
}
