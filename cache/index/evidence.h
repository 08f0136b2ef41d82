/* Comparing a remote's listing with the catalog, to tell whether the catalog describes it. */
#pragma once

#include "cache/node/node.h"

struct evidence {
	bool any_known;    /* the catalog knows some version of some object */
	bool has_objects;  /* the remote is not empty */
	bool has_original; /* it has a known object with the known date, so it is no copy */
	bool has_all;      /* it has every known object, if only as a copy */
};

/*
 * Lists the remote until it meets an original. With `own_uploads_only`, an upload by another node
 * counts as one only if its date is known exactly. Waits.
 */
MUST_CHECK int evidence_gather(struct engine *engine, struct remote_call *call,
                               bool own_uploads_only, struct evidence *out);
