// Requests to the manager, with the token that is good for it. See api/page_tokens.rs.

// The next managers' tokens by their marks. They stay out of the browser's storage, where a page
// that a stranger serves on this port could read them.
let ahead = {};
let suppliedBy;

// The token leaves the address bar, where it would be seen and copied along.
function takeLink() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!given) return;
  sessionStorage.setItem("token", encodeURIComponent(given));
  history.replaceState(null, "", location.pathname + location.search);
  [ahead, suppliedBy] = [{}, undefined];
}

function send(path, signal) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` };
  return fetch(path, { headers, signal, redirect: "error" });
}

// Whether there is another token to try.
function switchTo(mark) {
  const isNew = Object.hasOwn(ahead, mark) && ahead[mark] !== sessionStorage.getItem("token");
  if (isNew) sessionStorage.setItem("token", ahead[mark]);
  return isNew;
}

// The JSON at `path`, or null if the token is refused.
export async function ask(path, signal) {
  takeLink();
  let response = await send(path, signal);
  const mark = response.headers.get("Ebbtide-Mark");
  if (response.status === 401 && switchTo(mark)) response = await send(path, signal);
  if ([401, 403].includes(response.status)) return null;
  if (!response.ok) throw new Error(await response.text());
  const answer = await response.json();
  if (mark !== suppliedBy) {
    Object.assign(ahead, await (await send("tokens", signal)).json());
    suppliedBy = mark;
    switchTo(mark);
  }
  return answer;
}
