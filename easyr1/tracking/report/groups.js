// The browser of groups: what the model saw, what it said, and how that was scored.

function turnView(turn, index, turns) {
  const skipped = turn.number - (turns[index - 1]?.number ?? 0) - 1;
  const marks = [turn.valid ? null : " invalid", turn.cut ? " reply cut at the token limit" : null].filter(Boolean);
  const heading = html("h4", {}, `Turn ${turn.number}`, marks.map((mark) => html("span", { class: "cut" }, mark)));
  const seen = [turn.media.map((medium) => mediumView(medium)), textView(turn.observation, "seen")];
  const left = skipped === 1 ? `Turn ${turn.number - 1} is` : `Turns ${turn.number - skipped} to ${turn.number - 1} are`;
  return [skipped ? note(`${left} left out.`) : null, html("div", { class: "turn" }, heading, ...seen, textView(turn.text, "said"))];
}

const fact = (name, value, kind = "") => html("span", { class: kind }, `${name} `, html("b", {}, value));
const scoreFacts = (scores) => Object.entries(scores).map(([key, value]) => fact(key, number(value)));

// How an episode ended. Only an environment tells why, and what came of the last action.
function endingView({ ending, scores, turns }) {
  const heading = `The end, after turn ${turns.at(-1).number}${ending ? `: ${ending.reason}` : ""}`;
  const picture = ending?.jpeg ? html("img", { src: `data:image/jpeg;base64,${ending.jpeg}`, alt: "Last observation" }) : null;
  const text = ending?.observation ? textView(ending.observation, "seen") : null;
  return html("div", { class: "ending" }, html("h4", {}, heading), picture, text, html("div", { class: "facts" }, scoreFacts(scores)));
}

function responseView(response) {
  const { advantage = null, turns } = response;
  const tone = advantage > 0 ? "better" : advantage < 0 ? "worse" : "level";
  const facts = [
    advantage === null ? null : fact("advantage", (advantage > 0 ? "+" : "") + number(advantage), "advantage"),
    ...scoreFacts(response.scores),
    fact("tokens", String(response.tokens)),
    response.cut && !turns ? html("span", { class: "cut" }, "cut at the token limit") : null,
  ];
  const text = response.text ? textView(response.text) : note("Empty response.");
  const body = turns ? [...turns.flatMap(turnView), endingView(response)] : text;
  return html("li", { class: `response ${tone}` }, html("div", { class: "facts" }, facts), body);
}

function groupView(group) {
  const leftOut = (shown, total, what) => (shown < total ? note(`${shown} of ${total} ${what} are shown.`) : null);
  const best = [...group.responses].sort((a, b) => b.scores.overall - a.scores.overall);
  const task = html(
    "div",
    { class: "task" },
    html("h3", {}, group.location),
    mediaViews(group.media, group.answer, [["best", best[0].text], ["worst", best.length > 1 ? best.at(-1).text : ""]]),
    leftOut(group.media.length, group.media_count, "media"),
    html("h4", {}, "Prompt"),
    textView(group.prompt),
    html("h4", {}, "Ground truth"),
    textView(group.answer),
    (group.other_prompts ?? []).flatMap((other) => [
      html("h4", {}, `The plugin's ${other.name}`),
      ...other.media.map((medium) => mediumView(medium)),
      other.prompt ? textView(other.prompt) : null,
    ]),
  );
  const responses = html("ol", {}, best.map(responseView));
  const rest = leftOut(best.length, group.response_count, "responses");
  return html("article", { class: "card group" }, task, html("div", {}, responses, rest));
}

function sampleNote(groups) {
  const total = groups[0].group_count;
  if (total === undefined) return note(`A sample of ${groups.length} prompts.`);
  const order = "from the lowest mean reward to the highest";
  return note(groups.length < total ? `A sample: ${groups.length} of ${total} prompts, ${order}.` : `All prompts, ${order}.`);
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
    const groups = samples.filter((sample) => sample.step === step);
    list.replaceChildren(sampleNote(groups), ...groups.map(groupView));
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
  const hasBoxes = sources.some((each) => each.samples.some((sample) => boxesIn(sample.answer).length));
  const controls = [source, html("label", {}, "Step", slider, label), hasBoxes ? boxScaleChooser() : null];
  section.append(html("div", { class: "controls sticky" }, controls), list);
  select(0);
}
