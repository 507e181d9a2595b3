//! A server's API, for a thread that goes on using it while another kills and starts the server.

use std::path::PathBuf;

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder};

use super::{Server, listening};

pub struct Api {
    dir: PathBuf,
    token: String,
    http: Client,
}

impl Api {
    /// A request with the admin token, to wherever the server listens now, if it does.
    pub fn request(&self, method: Method, path: &str) -> Option<RequestBuilder> {
        let address = listening(&self.dir, "api")?;
        Some(self.http.request(method, format!("http://{address}{path}")).bearer_auth(&self.token))
    }
}

impl Server {
    pub fn api(&self) -> Api {
        Api { dir: self.dir.clone(), token: self.token(), http: self.http.clone() }
    }
}
