//! The entry point of the fuzz target. It is not part of the public API.

use std::{fmt::Debug, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Config, Topology,
    coordinator::State,
    framing,
    protocol::{
        call::{self, Call},
        handshake::{Handshake, Key},
        message::{Answer, Hello, Join, ToCoordinator, ToInstance},
    },
};

/// Reads `bytes` as a handshake, as call headers, and as a stream of frames.
pub fn decode(bytes: &[u8]) {
    if let Some((greeting, rest)) = bytes.split_first_chunk()
        && let Some(proof) = rest.first_chunk()
    {
        let key = Key::new(b"not in the input");
        assert!(
            Handshake::of_listener(&key, greeting, true)
                .verify(proof)
                .is_err()
        );
        if let Ok(mut dialler) = Handshake::of_dialler(&key, greeting, true) {
            assert!(dialler.prove().is_ok() && dialler.verify(proof).is_err());
        }
    }
    if let Some(header) = bytes.first_chunk()
        && let Some(call) = Call::decode(header)
    {
        assert_eq!(call.encode(), *header);
        call::disagreement([(0, call), (1, call)]);
    }
    coordinate(bytes);
}

/// What decodes goes on to a coordinator, which must survive any order of messages.
fn coordinate(mut stream: &[u8]) -> Option<()> {
    const INSTANCES: usize = 2;
    let config = Config::new(Topology::new(INSTANCES, INSTANCES, 0).ok()?);
    let mut state = State::new(&config, [0; 32]);
    loop {
        let (&prefix, rest) = stream.split_first_chunk()?;
        let (body, rest) = rest.split_at_checked(framing::body_length(prefix).ok()?)?;
        round_trip::<ToInstance>(body);
        round_trip::<Hello>(body);
        round_trip::<Answer>(body);
        if let Some(join) = round_trip::<Join>(body) {
            state.join(join).ok();
        }
        if let Some(message) = round_trip::<ToCoordinator>(body) {
            state.message(body.len() % INSTANCES, message);
        }
        state.tick(Duration::from_secs(10));
        stream = rest;
    }
}

fn round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(body: &[u8]) -> Option<T> {
    let decoded: T = framing::parse(body).ok()?;
    let again = framing::parse(&framing::frame(&decoded)[4..]);
    assert_eq!(again.ok().as_ref(), Some(&decoded));
    Some(decoded)
}
