// Runs inside a MiniWoB++ page: starts its task, describes it and acts on it.
window.agent = {
  CONTROLS: "a, button, input, textarea, option, [role=tab], [role=menuitem], [contenteditable=true]",
  HIDDEN: "script, style, #query, #reward-display, #sync-task-cover, #click-canvas",
  numbered: [],

  async start(seed) {
    Math.seedrandom(seed);
    core.EPISODE_MAX_TIME = 2 ** 31 - 1; // the longest that a timer can wait: 24 days
    core.startEpisodeReal();
    core.clearTimer();
    core.hideDisplay();
    window.alert = window.confirm = window.prompt = () => {}; // a dialog would block every tab
    addEventListener("submit", (event) => event.preventDefault()); // leaving the page would lose the episode
    addEventListener("click", (event) => event.target.closest("a[href]") && event.preventDefault());
    // Icons have no size until they load, so the numbers would depend on timing.
    const icons = [...document.querySelectorAll("*")].map((element) => getComputedStyle(element).content);
    const urls = new Set(icons.map((content) => content.match(/^url\("(.*)"\)/)?.[1]).filter(Boolean));
    const images = [...document.images, ...[...urls].map((src) => Object.assign(new Image(), { src }))];
    await Promise.allSettled(images.map((image) => image.decode()));
  },

  // `listenersOf` is the debugger's getEventListeners, which the page itself cannot reach.
  observe(listenersOf) {
    const tidy = (text) => text.replace(/\s+/g, " ").trim();
    const pointer = (element) => getComputedStyle(element).cursor == "pointer";
    const reacts = (element) =>
      ["click", "mousedown", "mouseup"].some((type) => type in listenersOf(element)) ||
      (pointer(element) && !pointer(element.parentElement));

    // A node's parts, in order: plain texts, and elements to act on with the text inside them.
    const partsOf = (node) => {
      if (node instanceof Text) return tidy(node.data) ? [{ text: tidy(node.data) }] : [];
      if (!(node instanceof Element) || node.matches(this.HIDDEN)) return [];
      const shown = node.closest("select") ?? node; // a closed list's options have no box
      if (!shown.checkVisibility({ visibilityProperty: true })) return [];
      const parts = node.matches("textarea") ? [] : [...node.childNodes].flatMap(partsOf);
      const box = shown.getBoundingClientRect();
      if (!box.width || !box.height || !(node.matches(this.CONTROLS) || reacts(node))) return parts;
      const inner = parts.filter((part) => part.element);
      const text = parts.flatMap((part) => (part.element ? [] : part.text)).join(" ");
      // A container without words of its own, or a label, only serves the elements inside it.
      if (inner.length && (!text || node.matches("label"))) return parts;
      return [{ element: node, text: this.describe(node, text) }, ...inner];
    };
    this.numbered = [];
    const lines = [...document.body.childNodes]
      .flatMap(partsOf)
      .map(({ element, text }) => (element ? `${this.numbered.push(element)}. ${text}` : text));

    const utterance = core.getUtterance();
    const corners = this.numbered.map((element) => element.getBoundingClientRect()).map((box) => [box.x, box.y]);
    const task = utterance.utterance ?? utterance;
    const names = this.numbered.map((element) => tidy(element.textContent));
    return { task, lines, names, corners, done: WOB_DONE_GLOBAL, reward: WOB_RAW_REWARD_GLOBAL };
  },

  describe(element, text) {
    const field = element.matches("input, textarea");
    const kind = field ? (element.type == "text" ? "text field" : element.type) : element.localName;
    if (element.matches("[type=checkbox], [type=radio]")) return kind + (element.checked ? " (checked)" : "");
    if (field) return `${kind} "${element.value}"`;
    const name = text || element.title || element.getAttribute("class") || element.id;
    return `${kind} "${name}"` + (element.selected ? " (selected)" : "");
  },

  // Events go to the element itself, so that one lying under another can still be clicked.
  click(number) {
    const element = this.numbered[number - 1];
    element.scrollIntoView({ block: "nearest" });
    if (element.matches("option")) {
      const list = element.closest("select");
      element.selected = !(list?.multiple && element.selected);
      for (const type of ["input", "change"]) list?.dispatchEvent(new Event(type, { bubbles: true }));
      return;
    }
    if (element.disabled) return;
    const box = element.getBoundingClientRect();
    const [clientX, clientY] = [box.x + box.width / 2, box.y + box.height / 2];
    const at = { bubbles: true, cancelable: true, view: window, clientX, clientY };
    element.dispatchEvent(new MouseEvent("mouseover", at));
    if (element.dispatchEvent(new MouseEvent("mousedown", at))) element.focus();
    element.dispatchEvent(new MouseEvent("mouseup", at));
    element.dispatchEvent(new MouseEvent("click", at));
  },

  // Selects a field's text, so that typing replaces it. False if the element takes no text.
  edit(number) {
    const element = this.numbered[number - 1];
    if (!element.matches(":read-write")) return false;
    element.focus();
    element.select?.();
    return true;
  },
};
