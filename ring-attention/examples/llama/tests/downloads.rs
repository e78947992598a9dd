use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    thread,
    time::Duration,
};

use tempfile::TempDir;

use crate::hub::Hub;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// A hub on loopback that has the model `a/b`, and redirects as the real one does.
fn serve() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut silent = Vec::new();
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request[0].split(' ').nth(1).unwrap();
            let allowed = request.iter().any(|line| line == "Authorization: Bearer right");
            let file = path.strip_prefix(&format!("/a/b/resolve/{COMMIT}")).unwrap_or(path);
            let answer = match file {
                _ if !allowed => "401 No\r\n\r\n",
                "/a/b/resolve/main/config.json" => {
                    &format!("307 Go\r\nLocation: /store\r\nX-Repo-Commit: {COMMIT}\r\n\r\n")
                }
                "/whole" => "302 Go\r\nLocation: /store\r\n\r\n",
                "/store" => "200 OK\r\nContent-Length: 5\r\n\r\nbytes",
                "/cut" | "/stalled" => "200 OK\r\nContent-Length: 9\r\n\r\nbytes",
                _ => "404 No\r\n\r\n",
            };
            write!(stream, "HTTP/1.1 {answer}").ok();
            silent.extend((file == "/stalled").then_some(stream));
        }
    });
    endpoint
}

fn hub(cache: &Path) -> Hub {
    Hub {
        endpoint: serve(),
        cache: cache.into(),
        token: Some("right".into()),
        offline: false,
        use_proxy: false,
        patience: Duration::from_secs(60),
        show_progress: false,
    }
}

#[test]
fn a_file_is_downloaded_whole_or_not_at_all() {
    let cache = TempDir::new().unwrap();
    let mut snapshot = hub(cache.path()).snapshot("a/b").unwrap();
    assert_eq!(snapshot.folder, cache.path().join("models--a--b/snapshots").join(COMMIT));
    snapshot.download("whole").unwrap();
    snapshot.download("absent").unwrap();
    snapshot.download("cut").unwrap_err();
    snapshot.hub.patience = Duration::from_millis(100);
    snapshot.download("stalled").unwrap_err();
    assert_eq!(fs::read_dir(&snapshot.folder).unwrap().count(), 1);

    let cached = Hub { offline: true, token: None, ..hub(cache.path()) }.snapshot("a/b").unwrap();
    cached.download("cut").unwrap();
    assert_eq!(fs::read(cached.folder.join("whole")).unwrap(), b"bytes");
}

#[test]
fn a_model_that_cannot_be_had_gets_the_reason() {
    let cache = TempDir::new().unwrap();
    for (hub, name, words) in [
        (hub(cache.path()), "a/c", "no such model"),
        (Hub { token: None, ..hub(cache.path()) }, "a/b", "HF_TOKEN"),
        (Hub { offline: true, ..hub(cache.path()) }, "a/b", "HF_HUB_OFFLINE"),
    ] {
        let error = hub.snapshot(name).err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }
}
