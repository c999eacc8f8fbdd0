// A click acts only on a button that the user has had time to see.

// Milliseconds for which a button that an update put under the pointer takes no click.
const SETTLING = 700;
const ACTS = "[data-acts]";

let [pointer, newcomer, timer] = [];

for (const kind of ["pointermove", "pointerdown"]) {
  addEventListener(kind, ({ clientX, clientY }) => (pointer = [clientX, clientY]), true);
}

const pointedAt = () => pointer && document.elementFromPoint(...pointer)?.closest(ACTS);

function settle() {
  newcomer?.removeAttribute("aria-disabled");
  clearTimeout(timer);
}

export function watchingPointer(update) {
  const before = pointedAt();
  update();
  const after = pointedAt();
  if (!after || after === before) return;
  settle();
  (newcomer = after).setAttribute("aria-disabled", true);
  timer = setTimeout(settle, SETTLING);
}

// The second half of a double click, and the repeats of a key that is held down, never act.
function guard(event) {
  const button = event.target.closest?.(ACTS);
  const isStray =
    event.type === "click"
      ? button && (event.detail > 1 || (event.detail && button.hasAttribute("aria-disabled")))
      : event.repeat && event.key === "Enter" && event.target.matches("button, input");
  if (!isStray) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", guard, true);
addEventListener("keydown", guard, true);
