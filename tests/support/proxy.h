/* An HTTP proxy on loopback that misbehaves to order. It runs on threads of the test itself. */
#pragma once

#include "util/base.h"

enum fault_kind {
	FAULT_DELAY,      /* waits for `delay`; the only kind that adds to another */
	FAULT_HOLD,       /* waits until the fault is removed, then goes on, client or no client */
	FAULT_DROP,       /* hangs up, and the server never sees the request */
	FAULT_DROP_REPLY, /* hangs up once the server has acted */
	FAULT_LATE,       /* hangs up, and delivers after `delay`, or else when removed */
	FAULT_REPLY,      /* answers with `status`, `headers` and `body` in the server's place */
	FAULT_CUT,        /* hangs up halfway through the reply's body */
	FAULT_STALL,      /* stops halfway through the reply's body until removed */
	FAULT_TRICKLE,    /* sends the reply's body `piece` bytes at a time, one for each `delay` */
	FAULT_FLIP,       /* inverts a byte in the middle of the reply's body */
	FAULT_FLIP_REQUEST, /* the same for the request's body */
};

#define WRITE_METHODS "PUT POST DELETE"
#define S3_ERROR(code) "<Error><Code>" code "</Code><Message>injected</Message></Error>"

/* The oldest fault that matches a request applies. A NULL filter matches everything. */
struct fault {
	enum fault_kind kind;
	const char *methods; /* such as "PUT POST" */
	const char *target;  /* a part of the path and query, as they are sent */
	const char *except;  /* a part that they must not have */
	const char *header;  /* a part of the headers, in any case */
	unsigned skip;       /* matches to let by first */
	unsigned times;      /* 0: every time */
	int64_t delay;
	size_t piece;
	int status;
	const char *headers; /* optional; each line ends in \r\n */
	const char *body;    /* optional */
};

struct proxy_request {
	const char *method, *target, *headers;
	uint64_t request_bytes, reply_bytes; /* of the bodies */
	int status;                          /* the server's or a fault's; 0 if none yet */
};

struct proxy;

/* With port 0 there is no server behind it, and what no fault answers is dropped. */
struct proxy *proxy_start(int server_port);
int proxy_port(const struct proxy *proxy);
/* http://127.0.0.1:PORT */
const char *proxy_endpoint(const struct proxy *proxy);

/* proxy_inject(proxy, .kind = FAULT_DROP, .methods = "GET"). Returns the fault's number. */
#define proxy_inject(proxy, ...) proxy_add(proxy, &(struct fault){__VA_ARGS__})
int proxy_add(struct proxy *proxy, const struct fault *fault);
/* How many requests the fault has met. */
unsigned proxy_hits(struct proxy *proxy, int fault);
/* How many pieces of FAULT_TRICKLE have been sent, or are waiting for their time. */
unsigned proxy_pieces(struct proxy *proxy);
void proxy_remove(struct proxy *proxy, int fault);
/* Removes every fault. */
void proxy_heal(struct proxy *proxy);
/* Requests that have arrived and are not finished, held and late ones included. */
unsigned proxy_in_flight(struct proxy *proxy);

/* The log, in order of arrival. Filters are as in a fault. */
size_t proxy_count(struct proxy *proxy, const char *methods, const char *target);
uint64_t proxy_reply_bytes(struct proxy *proxy, const char *methods, const char *target);
/* False past the end. */
bool proxy_logged(struct proxy *proxy, size_t index, struct proxy_request *out);
void proxy_clear_log(struct proxy *proxy);
