use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    thread,
    time::Duration,
};

use ring_attention::comm_core::conformance::on_each_rank;
use tempfile::TempDir;
use url::Url;

use crate::{client::Client, hub::Hub, proxy::Proxies};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const BYTES: &str = "200 OK\r\nContent-Length: 5\r\n\r\nbytes";

/// A server on loopback. It is given each request's target, and whether that came with the token.
fn serve(mut answer: impl FnMut(&str, bool) -> String + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut silent = Vec::new();
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let target = request[0].split(' ').nth(1).unwrap();
            let has_token = request.iter().any(|line| line == "Authorization: Bearer right");
            write!(stream, "HTTP/1.1 {}", answer(target, has_token)).ok();
            silent.extend(target.ends_with("/stalled").then_some(stream));
        }
    });
    endpoint
}

/// A hub that has the model `a/b`, which was once `a/old`, and redirects as the real one does.
fn hub(cache: &Path) -> Hub {
    let store = serve(|_, has_token| if has_token { "400 No\r\n\r\n" } else { BYTES }.into());
    let go = |to: &str| format!("307 Go\r\nLocation: {to}\r\n\r\n");
    let endpoint = serve(move |path, has_token| {
        match path.strip_prefix(&format!("/a/b/resolve/{COMMIT}")).unwrap_or(path) {
            _ if !has_token => "401 No\r\n\r\n".into(),
            _ if path.starts_with("/a/old/") => go(&path.replace("/old/", "/b/")),
            _ if path.starts_with("/a/loop/") => go(path),
            "/a/b/resolve/main/config.json" => go(&format!("{store}\r\nX-Repo-Commit: {COMMIT}")),
            "/whole" => go(&store),
            "/cut" | "/stalled" => "200 OK\r\nContent-Length: 9\r\n\r\nbytes".into(),
            _ => "404 No\r\n\r\n".into(),
        }
    });
    Hub { endpoint, cache: cache.into(), client: client(), offline: false, show_progress: false }
}

fn client() -> Client {
    Client {
        token: Some("right".into()),
        proxies: Proxies::default(),
        patience: Duration::from_secs(60),
        pause: Duration::from_millis(1),
    }
}

/// Variables written as `NAME=value`, with spaces between them.
fn proxies(variables: &str) -> Proxies {
    Proxies::new(|name| {
        let mut pairs = variables.split(' ').filter_map(|word| word.split_once('='));
        pairs.find(|(other, _)| *other == name).map(|(_, value)| value.into())
    })
}

fn under_watchdog(test: fn(&Path)) {
    on_each_rank(vec![TempDir::new().unwrap()], move |cache| test(cache.path()));
}

#[test]
fn a_file_is_downloaded_whole_or_not_at_all() {
    under_watchdog(|cache| {
        let mut snapshot = hub(cache).snapshot("a/b").unwrap();
        assert_eq!(snapshot.folder, cache.join("models--a--b/snapshots").join(COMMIT));
        snapshot.download("whole").unwrap();
        snapshot.download("absent").unwrap();
        snapshot.download("cut").unwrap_err();
        snapshot.hub.client.patience = Duration::from_millis(100);
        snapshot.download("stalled").unwrap_err();
        assert_eq!(fs::read_dir(&snapshot.folder).unwrap().count(), 1);

        let cached = Hub { offline: true, ..hub(cache) }.snapshot("a/b").unwrap();
        cached.download("cut").unwrap();
        assert_eq!(fs::read(cached.folder.join("whole")).unwrap(), b"bytes");
    });
}

#[test]
fn a_model_that_cannot_be_had_gets_the_reason() {
    under_watchdog(|cache| {
        for (hub, name, words) in [
            (hub(cache), "a/c", "no such model"),
            (hub(cache), "a/loop", "redirects more than"),
            (Hub { client: Client { token: None, ..client() }, ..hub(cache) }, "a/b", "HF_TOKEN"),
            (Hub { offline: true, ..hub(cache) }, "a/b", "HF_HUB_OFFLINE"),
        ] {
            let error = hub.snapshot(name).err().unwrap().to_string();
            assert!(error.contains(words), "{error}");
        }
    });
}

#[test]
fn a_renamed_model_is_found_by_its_old_name() {
    under_watchdog(|cache| {
        let snapshot = hub(cache).snapshot("a/old").unwrap();
        snapshot.download("whole").unwrap();
        assert_eq!(fs::read(snapshot.folder.join("whole")).unwrap(), b"bytes");
    });
}

#[test]
fn a_passing_failure_is_tried_again_five_times() {
    under_watchdog(|_| {
        let succeeds_after = |failures: &'static [&str]| {
            let mut answers = failures.iter().map(|failure| format!("{failure}\r\n\r\n"));
            let url = serve(move |_, _| answers.next().unwrap_or(BYTES.into()));
            client().ask("GET", &url, |_| false).is_ok()
        };
        assert!(succeeds_after(&[
            "429 No\r\nRetry-After: 0",
            "500 No",
            "502 No",
            "503 No",
            "504 No"
        ]));
        assert!(!succeeds_after(&["503 No"; 6]));
        assert!(!succeeds_after(&["400 No"]));
    });
}

#[test]
fn a_request_takes_the_proxy_unless_its_host_is_exempt() {
    under_watchdog(|_| {
        let [server, proxy] =
            ["direct", "proxy"].map(|who| serve(move |_, _| format!("200 {who}\r\n\r\n")));
        for (more, expected) in [("", "proxy"), ("NO_PROXY=a.test,127.0.0.1", "direct")] {
            let client =
                Client { proxies: proxies(&format!("HTTP_PROXY={proxy} {more}")), ..client() };
            let response = client.ask("GET", &server, |_| false).unwrap().unwrap();
            assert_eq!(response.status_text(), expected);
        }
    });
}

#[test]
fn the_proxy_variables_mean_what_they_do_in_python() {
    for (variables, url, proxied) in [
        ("HTTP_PROXY=p", "https://hub.test", false),
        ("HTTPS_PROXY=p https_proxy=", "https://hub.test", false),
        ("ALL_PROXY=p", "https://hub.test", true),
        ("ALL_PROXY=p no_proxy=*", "https://hub.test", false),
        ("ALL_PROXY=p NO_PROXY=a,,HUB.test", "https://cdn.hub.test", false),
        ("ALL_PROXY=p NO_PROXY=hub.test,", "https://myhub.test", true),
        ("ALL_PROXY=p NO_PROXY=.hub.test", "https://hub.test", true),
        ("ALL_PROXY=p NO_PROXY=*.hub.test", "https://cdn.hub.test", false),
        ("ALL_PROXY=p NO_PROXY=hub.test:81", "https://hub.test", true),
        ("ALL_PROXY=p NO_PROXY=hub.test:81", "https://hub.test:81", false),
        ("ALL_PROXY=p NO_PROXY=http://hub.test", "https://hub.test", true),
        ("ALL_PROXY=p NO_PROXY=0.0.1", "http://127.0.0.1", true),
        ("ALL_PROXY=p NO_PROXY=::1", "http://[::1]:81", false),
    ] {
        let proxy = proxies(variables).of(&Url::parse(url).unwrap()).unwrap();
        assert_eq!(proxy.is_some(), proxied, "{url} with {variables}");
    }
}

#[test]
fn a_stopped_download_of_another_process_is_not_awaited_for_ever() {
    under_watchdog(|cache| {
        let mut snapshot = hub(cache).snapshot("a/b").unwrap();
        let lock = File::create(cache.join("models--a--b/.lock")).unwrap();
        lock.lock().unwrap();
        snapshot.hub.client.patience = Duration::from_millis(50);
        let error = snapshot.download("whole").unwrap_err().to_string();
        assert!(error.contains("makes no progress"), "{error}");
    });
}
