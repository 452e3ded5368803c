const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Wraps an async task so that it may be asked for at any rate. Calls that come while it runs or rests become
 * one more run. It rests longer after a slow run, so a busy server or a slow browser is asked less often.
 * `now` skips the rest, for what the user has just asked for.
 */
export function paced(task, rest = 400) {
  let busy = false;
  let wanted = false;
  let hurried = false;
  let wake = () => {};

  return async ({ now = false } = {}) => {
    wanted = true;
    hurried ||= now;
    if (now) wake();
    if (busy) return;
    busy = true;
    try {
      while (wanted) {
        wanted = hurried = false;
        const began = performance.now();
        await task();
        const woken = new Promise((resolve) => (wake = resolve));
        if (!hurried) await Promise.race([woken, sleep(Math.max(rest, 3 * (performance.now() - began)))]);
      }
    } finally {
      busy = false;
    }
  };
}

/** The JSON at `url`, or null if the server cannot give it just now. */
export async function fetchJson(url) {
  try {
    const response = await fetch(url);
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}
