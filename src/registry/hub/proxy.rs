//! Which proxy a request goes through, by the rules of `huggingface_hub`'s HTTP client. ureq's own differ.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

use crate::api::{Result, invalid};

pub struct Proxies {
    http: Option<Variable>,
    https: Option<Variable>,
    /// `NO_PROXY`, in lower case.
    exceptions: String,
}

struct Variable {
    name: String,
    value: String,
}

impl Proxies {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        // The name in lower case wins, even if its value is empty.
        let get = |lower: &str| {
            let mut names = [lower.to_owned(), lower.to_uppercase()].into_iter();
            let found = names.find_map(|name| Some(Variable { value: variable(&name)?.trim().into(), name }));
            found.filter(|found| !found.value.is_empty())
        };
        Self {
            http: get("http_proxy").or_else(|| get("all_proxy")),
            https: get("https_proxy").or_else(|| get("all_proxy")),
            exceptions: get("no_proxy").map(|found| found.value.to_lowercase()).unwrap_or_default(),
        }
    }

    pub fn for_url(&self, url: &Uri) -> Result<Option<Proxy>> {
        let chosen = if url.scheme_str() == Some("https") { &self.https } else { &self.http };
        let is_exempt = self.exceptions.split(',').any(|entry| exempts(entry.trim(), url));
        let Some(Variable { name, value }) = chosen.as_ref().filter(|_| !is_exempt) else { return Ok(None) };
        // The value stays out of the messages, since it may hold a password.
        let cause = match Proxy::new(value) {
            Ok(proxy) if matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) => {
                return Ok(Some(proxy));
            }
            Ok(_) => "a SOCKS proxy",
            Err(_) => "something else",
        };
        Err(invalid!(
            "{name}: expected an http or https URL, got {cause}; correct it, or add {} to NO_PROXY",
            url.host().unwrap_or_default()
        ))
    }
}

/// Whether one entry of `NO_PROXY` covers the URL.
fn exempts(entry: &str, url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().to_lowercase();
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let (scheme, rest) = entry.split_once("://").map_or((None, entry), |(scheme, rest)| (Some(scheme), rest));
    if scheme.is_some_and(|scheme| scheme != "all" && Some(scheme) != url.scheme_str()) {
        return false;
    }
    let rest = rest.trim_end_matches('/');
    if let Ok(network) = rest.parse::<IpNet>() {
        return address(&host).is_some_and(|address| network.contains(&address));
    }
    // The colons of a bare IPv6 address introduce no port.
    let (name, port) = match rest.rsplit_once(':').map(|(name, port)| (name, port.parse::<u16>())) {
        Some((name, Ok(port))) if address(rest).is_none() => (name, Some(port)),
        _ => (rest, None),
    };
    let is_under = |domain: &str| host.strip_suffix(domain).is_some_and(|inner| inner.ends_with('.'));
    let covers_host = match name.strip_prefix("*.").or_else(|| name.strip_prefix('.')) {
        Some(domain) => is_under(domain),
        None if name == "*" => true,
        None if address(name).is_some() => address(name) == address(&host),
        None if scheme.is_some() || name == "localhost" => name == host,
        None => !name.is_empty() && (name == host || is_under(name)),
    };
    covers_host && port.is_none_or(|port| port == port_of(url))
}

pub fn port_of(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_names_addresses_and_networks() {
        for (entry, covered, not_covered) in [
            ("example.com", "https://Example.com", "https://myexample.com"),
            ("example.com", "https://cdn.eu.example.com", "https://example.com.org"),
            (".example.com", "https://cdn.example.com", "https://example.com"),
            ("*.example.com", "https://cdn.example.com", "https://example.com"),
            ("example.com:8443", "https://cdn.example.com:8443", "https://example.com"),
            ("https://example.com", "https://example.com", "http://example.com"),
            ("https://example.com", "https://example.com:8443", "https://cdn.example.com"),
            ("localhost", "http://localhost:1", "http://a.localhost"),
            ("10.0.0.0/8", "http://10.1.2.3", "http://11.1.2.3"),
            ("::1", "http://[::1]:8", "http://[::2]:1"),
            ("[::1]:8", "http://[::1]:8", "http://[::1]:9"),
            ("fd00::/8", "http://[fd12::1]", "http://[fe00::1]"),
        ] {
            let covers = |url: &str| exempts(entry, &url.parse().unwrap());
            assert!(covers(covered) && !covers(not_covered), "{entry}");
        }
    }
}
