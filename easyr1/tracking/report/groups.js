// The browser of groups: what the model saw, what it said, and how that was scored.

function mediumView(medium) {
  const frames = medium.frames.map((frame) => {
    const alt = medium.kind === "video" ? `Frame at ${number(frame.time)} s` : "Image in the prompt";
    const time = medium.kind === "video" ? html("small", {}, `${number(frame.time)} s`) : null;
    return html("div", {}, html("img", { src: `data:image/jpeg;base64,${frame.jpeg}`, alt }), time);
  });
  const facts = [medium.kind, medium.size.join(" × ")];
  if (medium.kind === "video") facts.push(`${medium.frame_count} frames`);
  if (!frames.length) facts.push("no thumbnail");
  const caption = html("figcaption", {}, facts.join(" · "));
  return html("figure", {}, html("div", { class: frames.length > 1 ? "frames" : "picture" }, frames), caption);
}

function turnView(turn) {
  const heading = html("h4", {}, `Turn ${turn.number}`, turn.valid ? null : html("span", { class: "cut" }, " invalid"));
  const seen = [turn.media.map(mediumView), html("pre", { class: "seen" }, turn.observation)];
  return html("div", { class: "turn" }, heading, ...seen, html("pre", { class: "said" }, turn.text));
}

function responseView(response) {
  const { advantage } = response;
  const tone = advantage > 0 ? "better" : advantage < 0 ? "worse" : "level";
  const fact = (name, value, kind = "") => html("span", { class: kind }, `${name} `, html("b", {}, value));
  const facts = [
    advantage === null ? null : fact("advantage", (advantage > 0 ? "+" : "") + number(advantage), "advantage"),
    ...Object.entries(response.scores).map(([key, value]) => fact(key, number(value))),
    fact("tokens", String(response.tokens)),
    response.cut ? html("span", { class: "cut" }, "cut at the limit") : null,
  ];
  const text = response.text ? html("pre", {}, response.text) : note("Empty response.");
  return html("li", { class: `response ${tone}` }, html("div", { class: "facts" }, facts), response.turns?.map(turnView) ?? text);
}

function groupView(group) {
  const leftOut = (shown, total, what) => (shown < total ? note(`${shown} of ${total} ${what} are shown.`) : null);
  const task = html(
    "div",
    { class: "task" },
    html("h3", {}, group.location),
    group.media.map(mediumView),
    leftOut(group.media.length, group.media_count, "media"),
    html("h4", {}, "Prompt"),
    html("pre", {}, group.prompt),
    html("h4", {}, "Ground truth"),
    html("pre", {}, group.answer),
  );
  const best = [...group.responses].sort((a, b) => b.scores.overall - a.scores.overall);
  const responses = html("ol", {}, best.map(responseView));
  const rest = leftOut(best.length, group.response_count, "responses");
  return html("article", { class: "card group" }, task, html("div", {}, responses, rest));
}

function showGroups(section, runs) {
  const sources = runs.flatMap((run) =>
    unique(run.samples.map((sample) => sample.split))
      .sort()
      .map((split) => ({
        label: runs.length > 1 ? `${run.name} · ${split}` : split,
        samples: run.samples.filter((sample) => sample.split === split),
      })),
  );
  if (!sources.length) return section.append(note("No samples were stored with these logs."));
  const list = html("div", { class: "groups" });
  const slider = html("input", { type: "range", min: 0, "aria-label": "Step", oninput: draw });
  const label = html("output");
  let samples = [];
  let steps = [];
  function draw() {
    const step = steps[slider.value];
    label.textContent = step;
    list.replaceChildren(...samples.filter((sample) => sample.step === step).map(groupView));
  }
  function select(index) {
    const wanted = steps[slider.value] ?? Infinity; // stay near the step, so that runs can be compared
    samples = sources[index].samples;
    steps = unique(samples.map((sample) => sample.step));
    slider.max = steps.length - 1;
    slider.value = Math.max(steps.findLastIndex((step) => step <= wanted), 0);
    draw();
  }
  const source = chooser("From", sources.map(({ label }) => label), 0, select);
  section.append(html("div", { class: "controls sticky" }, source, html("label", {}, "Step", slider, label)), list);
  select(0);
}
