// Talking to the server, now and again and again.

// Throws an Error with a message to show, and the HTTP status and error code if there were any.
export async function send(url, options) {
  const response = await fetch(url, { signal: AbortSignal.timeout(30_000), ...options }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(unanswered(options?.method));
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, code: body?.error?.code });
}

// A change may have arrived although its answer did not.
const unanswered = (method = "GET") =>
  method === "GET" ? "The server cannot be reached." : "No answer came from the server, so this may or may not have been done.";

// A key is checked first, because fetch reports a header that it cannot send as a network failure.
export function bearer(key) {
  if (/[^\x21-\x7e]/.test(key)) throw new Error("A key has only ASCII letters, digits and dashes.");
  return { authorization: `Bearer ${key}` };
}

// Runs `step` every so often while the tab is in view, one run at a time, and at once when it comes back.
export function poll(seconds, step) {
  let busy = false;
  async function run() {
    if (busy || document.hidden) return;
    busy = true;
    await step().finally(() => (busy = false));
  }
  setInterval(run, seconds * 1000);
  document.addEventListener("visibilitychange", run);
  return run;
}
