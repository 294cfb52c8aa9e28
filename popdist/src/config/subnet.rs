//! A network in CIDR form.

use std::{fmt, net::IpAddr, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A range of addresses such as `10.1.0.0/16` or `fd00::/64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet {
    network: IpAddr,
    prefix: u32,
}

impl Subnet {
    /// Whether `address` lies in this range.
    pub fn contains(&self, address: IpAddr) -> bool {
        let shared_bits = match (self.network, address.to_canonical()) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix
    }
}

impl FromStr for Subnet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (network, prefix) = text.split_once('/')?;
            let (network, prefix): (IpAddr, u32) = (network.parse().ok()?, prefix.parse().ok()?);
            let bits = if network.is_ipv4() { 32 } else { 128 };
            (prefix <= bits).then_some(Self { network, prefix })
        };
        parse().ok_or_else(|| Error::Config("expected a subnet such as 10.1.0.0/16".into()))
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.network, self.prefix)
    }
}
