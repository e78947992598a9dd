//! Links between the ranks of a communicator. A payload leaves only when its receiver asks.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    net::Shutdown,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    sync::{Arc, Condvar, Mutex, OnceLock},
    thread,
    time::Duration,
};

/// An offer says what it is, after a byte for whether its kernel also receives from this peer.
const OFFER: u8 = 0;
const ASK: u8 = 1;
const PAYLOAD: u8 = 2;

pub(crate) struct Mesh {
    pub(crate) name: String,
    pub(crate) rank: usize,
    links: Vec<OnceLock<Mutex<UnixStream>>>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// By peer and kind.
    frames: Vec<[VecDeque<Vec<u8>>; 3]>,
    stopped: bool,
}

impl Mesh {
    pub(crate) fn new(name: String, rank: usize, ranks: usize) -> Arc<Self> {
        let state = Mutex::new(State { frames: vec![Default::default(); ranks], stopped: false });
        let links = (0..ranks).map(|_| OnceLock::new()).collect();
        Arc::new(Self { name, rank, links, state, changed: Condvar::new() })
    }

    pub(crate) fn ranks(&self) -> usize {
        self.links.len()
    }

    /// Links to every other rank. Here and below, `None` means that it was stopped first.
    pub(crate) fn connect(self: &Arc<Self>) -> Option<()> {
        let address =
            |rank| SocketAddr::from_abstract_name(format!("{}/{rank}", self.name)).unwrap();
        let listener = UnixListener::bind_addr(&address(self.rank));
        let listener = listener.unwrap_or_else(|_| crate::breach("two ranks have one number"));
        listener.set_nonblocking(true).unwrap();
        for lower in 0..self.rank {
            let mut link = self.retry(|| UnixStream::connect_addr(&address(lower)))?;
            link.write_all(&[self.rank as u8]).ok();
            self.adopt(lower, link);
        }
        for _ in self.rank + 1..self.ranks() {
            let (mut link, mut peer) = (self.retry(|| listener.accept())?.0, [0]);
            link.read_exact(&mut peer).ok()?;
            self.adopt(peer[0].into(), link);
        }
        Some(())
    }

    fn retry<T>(&self, attempt: impl Fn() -> io::Result<T>) -> Option<T> {
        while !self.state.lock().unwrap().stopped {
            match attempt() {
                Ok(outcome) => return Some(outcome),
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        }
        None
    }

    fn adopt(self: &Arc<Self>, peer: usize, link: UnixStream) {
        let (mesh, mut reader) = (self.clone(), link.try_clone().unwrap());
        self.links[peer].set(Mutex::new(link)).unwrap();
        thread::spawn(move || -> io::Result<()> {
            loop {
                let mut head = [0; 9];
                reader.read_exact(&mut head)?;
                let [kind, length @ ..] = head;
                let mut frame = vec![0; u64::from_le_bytes(length) as usize];
                reader.read_exact(&mut frame)?;
                mesh.push(peer, kind, frame);
            }
        });
    }

    fn push(&self, peer: usize, kind: u8, frame: Vec<u8>) {
        self.state.lock().unwrap().frames[peer][usize::from(kind)].push_back(frame);
        self.changed.notify_all();
    }

    fn write(&self, peer: usize, kind: u8, frame: &[u8]) {
        match self.links[peer].get() {
            // A dead peer goes unnoticed.
            Some(link) => {
                let bytes = [&[kind][..], &(frame.len() as u64).to_le_bytes(), frame].concat();
                link.lock().unwrap().write_all(&bytes).ok();
            }
            None => self.push(peer, kind, frame.to_vec()),
        }
    }

    fn take(
        &self,
        peer: usize,
        kind: u8,
        meanwhile: impl Fn(&[VecDeque<Vec<u8>>; 3]),
    ) -> Option<Vec<u8>> {
        let mut state = self.state.lock().unwrap();
        while !state.stopped {
            if let Some(frame) = state.frames[peer][usize::from(kind)].pop_front() {
                return Some(frame);
            }
            meanwhile(&state.frames[peer]);
            state = self.changed.wait(state).unwrap();
        }
        None
    }

    /// Sends what `payload` then reads. `also_receives` is whether the kernel receives from `peer` too.
    pub(crate) fn send(
        &self,
        peer: usize,
        call: &str,
        also_receives: bool,
        payload: impl FnOnce() -> Vec<u8>,
    ) -> Option<()> {
        self.write(peer, OFFER, &[&[also_receives.into()], call.as_bytes()].concat());
        self.take(peer, ASK, |frames| {
            let crossed = !also_receives
                && frames[usize::from(OFFER)].front().is_some_and(|offer| offer[0] == 0);
            rule!(
                !crossed,
                "ranks {} and {peer} each send before they receive, outside a group",
                self.rank
            );
        })?;
        self.write(peer, PAYLOAD, &payload());
        Some(())
    }

    pub(crate) fn receive(&self, peer: usize, call: &str) -> Option<Vec<u8>> {
        let offer = self.take(peer, OFFER, |_| ())?;
        let theirs = String::from_utf8_lossy(&offer[1..]);
        rule!(theirs == call, "rank {} calls {call}, but rank {peer} calls {theirs}", self.rank);
        self.write(peer, ASK, &[]);
        self.take(peer, PAYLOAD, |_| ())
    }

    /// Every rank's `own` bytes, in rank order.
    pub(crate) fn gather(&self, call: &str, own: &[u8]) -> Option<Vec<Vec<u8>>> {
        thread::scope(|scope| {
            for peer in 0..self.ranks() {
                scope.spawn(move || self.send(peer, call, true, || own.to_vec()));
            }
            let receives: Vec<_> = (0..self.ranks())
                .map(|peer| scope.spawn(move || self.receive(peer, call)))
                .collect();
            receives.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    pub(crate) fn stop(&self) {
        self.state.lock().unwrap().stopped = true;
        self.changed.notify_all();
        // A writer may be stuck on a frozen peer, and hold its link.
        let links = self.links.iter().filter_map(|link| link.get()?.try_lock().ok());
        links.for_each(|link| drop(link.shutdown(Shutdown::Both)));
    }
}
