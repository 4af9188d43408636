//! Opening providers, and having all of an engine's cores serve its listeners.

use petasos_na::provider::{self, Newcomer, Role, Route, Transports, addr_of_listeners, endpoints};
use petasos_na::{Addr, Result};

use super::state::{Endpoint, State, closed};

/// An instance that listens on the first core, and whose peers the others can serve too.
pub(super) struct Shared {
    route: Route,
    /// For those in turn.
    parts: std::vec::IntoIter<Newcomer>,
}

impl Shared {
    /// Gives the next core its provider.
    pub fn join(&mut self, transports: &dyn Transports, state: &mut State) -> Result<()> {
        let mut provider = transports.open_beside(&self.route)?;
        self.parts.next().map_or(Ok(()), |part| provider.join(part))?;
        let endpoint = Endpoint::new(provider, self.route.instance.clone(), false)?;
        Ok(_ = state.endpoints.add(&mut Some(endpoint)))
    }
}

/// Has the first core's providers prepare the parts of the others.
pub(super) fn split_all(shared: &mut [Shared], cores: usize, first: &mut State) -> Result<()> {
    for Shared { route, parts } in shared.iter_mut().filter(|_| cores > 1) {
        let provider = first.endpoints.find(&route.instance);
        let split =
            provider.and_then(|it| first.endpoints.provider(it)).ok_or_else(closed)?.split(cores);
        let what = format_args!("cannot share {} between {cores} cores", route.endpoint);
        *parts = split.map_err(|error| error.context(what))?.into_iter();
    }
    Ok(())
}

pub(super) fn open(route: &Route, transports: &dyn Transports) -> Result<Endpoint> {
    Endpoint::new(transports.open(route)?, route.instance.clone(), *route == transports.loopback())
}

fn find_or_open(route: &Route, transports: &dyn Transports, state: &mut State) -> Result<usize> {
    match state.endpoints.find(&route.instance) {
        Some(endpoint) => Ok(endpoint),
        None => Ok(state.endpoints.add(&mut Some(open(route, transports)?))),
    }
}

/// Listens on each route of `asked`, and returns what to tell peers. It adds those to `shared` whose
/// peers the other cores can serve too.
pub(super) fn listen_on_all(
    asked: &[Addr],
    transports: &dyn Transports,
    state: &mut State,
    shared: &mut Vec<Shared>,
) -> Result<Addr> {
    let mut listen_on = |asked: &provider::Endpoint| -> Result<Vec<provider::Endpoint>> {
        let mut advertised = Vec::new();
        for route in transports.resolve(asked, Role::Listen)? {
            let endpoint = find_or_open(&route, transports, state)?;
            let provider = state.endpoints.provider(endpoint).ok_or_else(closed)?;
            advertised.extend(transports.advertise(asked, provider.listen(&route.endpoint)?)?);
            let is_known = shared.iter().any(|it| it.route.instance == route.instance);
            if provider.shares_listeners() && !is_known {
                shared.push(Shared { route, parts: Vec::new().into_iter() });
            }
        }
        Ok(advertised)
    };
    let bound = asked.iter().flat_map(endpoints).map(|endpoint| {
        listen_on(endpoint)
            .map_err(|error| error.context(format_args!("cannot listen on {endpoint}")))
    });
    bound.collect::<Result<_>>().and_then(addr_of_listeners)
}
