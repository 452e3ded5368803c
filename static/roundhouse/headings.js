// Shortens each round's heading on a timeline to what its box has room for, at any width and zoom.
// It is a classic script, since the HTML report holds it too.
function fitHeadings(plot) {
  const CHARACTER_PIXELS = 6.5;
  const fit = () => {
    const [headings] = plot.data;
    if (!headings?.meta) return;
    const [from, until] = plot.layout.xaxis.range;
    const pixels = plot.querySelector(".nsewdrag").getBoundingClientRect().width / (until - from);
    const text = headings.meta.choices.map((choices, place) => {
      const fits = (line) => line.length * CHARACTER_PIXELS <= headings.x[place] * pixels;
      return choices.find((choice) => choice.split("<br>").every(fits)) ?? choices.at(-1);
    });
    if (String(text) !== String(headings.text)) Plotly.restyle(plot, { text: [text] }, [0]);
  };
  plot.on("plotly_afterplot", () => requestAnimationFrame(fit));
  fit();
}
