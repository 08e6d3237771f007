// The summary, the settings, and the page as a whole.

function change(values) {
  if (!values.length) return "–";
  return values.length === 1 ? number(values[0][1]) : `${number(values[0][1])} → ${number(values.at(-1)[1])}`;
}

function showSummary(section, runs) {
  const rows = runs.map((run) => {
    const validations = points(run, "val/reward_score");
    const best = validations.find(([step]) => step === run.best);
    const error = best && points(run, "val/reward_score_stderr").find(([step]) => step === best[0]);
    const seconds = points(run, "timing_s/step").map(([, value]) => value);
    return [
      [swatch(color(run.index)), html("b", {}, run.name)],
      String(run.config["worker.actor.model.model_path"] || "–"),
      String(run.steps.at(-1) ?? "–"),
      change(points(run, "reward/overall")),
      change(validations),
      best ? `${number(best[1])}${error ? ` ± ${number(error[1], 2)}` : ""} at step ${best[0]}` : "–",
      seconds.length ? duration(mean(seconds) * seconds.length) : "–",
    ];
  });
  section.append(table(["Run", "Model", "Last step", "Reward", "Validation", "Best checkpoint", "Time in steps"], rows));
  for (const run of runs.filter((run) => run.changes.length)) {
    const steps = run.changes.map((resume) => resume.first_step).join(", ");
    section.append(note(`${run.name} changed its settings at step ${steps}. See Settings.`));
  }
}

function showSettings(section, runs) {
  const known = runs.filter((run) => Object.keys(run.config).length);
  if (!known.length) return section.append(note("No settings were stored with these logs."));
  const text = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? "–"));
  const keys = unique(known.flatMap((run) => Object.keys(run.config)));
  const rows = keys.map((key) => [key, ...known.map((run) => text(run.config[key]))]);
  const headings = ["Key", ...known.map((run) => run.name)];
  const differing = rows.filter(([, ...values]) => unique(values).length > 1);
  const changes = runs.flatMap((run) =>
    run.changes.flatMap((resume) =>
      Object.entries(resume.changes).map(([key, [before, after]]) => {
        const edited = text(before) === text(after) ? " (edited)" : "";
        return [run.name, String(resume.first_step), key, text(before), text(after) + edited];
      }),
    ),
  );
  if (changes.length) {
    section.append(note("Changed on resuming."), table(["Run", "From step", "Key", "Before", "After"], changes));
  }
  if (differing.length) section.append(note("Where the runs differ."), table(headings, differing));
  section.append(html("details", {}, html("summary", {}, `All ${rows.length} settings`), table(headings, rows)));
}

const runs = JSON.parse(document.getElementById("data").textContent).map((run, index) => ({ ...run, index }));
document.title = `${runs.map((run) => run.name).join(", ")} · easyr1 report`;
const sections = { summary: showSummary, curves: showCurves, time: showTime, groups: showGroups, settings: showSettings };
for (const [id, show] of Object.entries(sections)) show(document.getElementById(id), runs);
