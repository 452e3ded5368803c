// Shortens each round's heading on a timeline to what its box has room for, at any width and zoom.
// It is a classic script, since the HTML report holds it too.
function fitHeadings(plot) {
  const CHARACTER_PIXELS = 6.5;
  const TWO_LINES_PIXELS = 32;
  const fit = () => {
    const [headings] = plot.data;
    if (!headings?.meta) return;
    const [from, until] = plot.layout.xaxis.range;
    const [bottom, top] = plot.layout.yaxis.range;
    const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
    const pixels = area.width / (until - from);
    // A legend that wraps takes its room from the boxes, and Plotly hides a text that is too tall.
    const isLow = (headings.width * area.height) / Math.abs(top - bottom) < TWO_LINES_PIXELS;
    const text = headings.meta.choices.map((choices, place) => {
      const fits = (line) => line.length * CHARACTER_PIXELS <= headings.x[place] * pixels;
      const shaped = isLow ? choices.map((choice) => choice.replace(/ ?<br>/, " ")) : choices;
      return shaped.find((choice) => choice.split("<br>").every(fits)) ?? shaped.at(-1);
    });
    if (String(text) !== String(headings.text)) Plotly.restyle(plot, { text: [text] }, [0]);
  };
  plot.on("plotly_afterplot", () => requestAnimationFrame(fit));
  fit();
}
