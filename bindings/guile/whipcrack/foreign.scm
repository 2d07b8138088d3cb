;;; The C interface as Scheme procedures: handles, conversions and errors.
;;;
;;; This module serves the others, and may change.

(define-module (whipcrack foreign)
  #:use-module (ice-9 atomic)
  #:use-module (ice-9 control)
  #:use-module (ice-9 exceptions)
  #:use-module (ice-9 match)
  #:use-module (rnrs bytevectors)
  #:use-module (srfi srfi-1)
  #:use-module (srfi srfi-9)
  #:use-module (srfi srfi-9 gnu)
  #:use-module (system foreign)
  #:use-module (system foreign-library)
  #:export (whipcrack-error? whipcrack-error-kind fail
            foreign make-foreign define-foreign call-with-pointer after-call call-with-progress
            handle-type models handle? set-handle-printer! close! weigh!
            as through in-list raw out pointer-at
            u32 u64 i64 size f32 f64 flag text handle maybe
            utf-8 new-handle new-text take-bytes
            struct options sampling device))

(define library
  (catch 'misc-error
    (lambda () (load-foreign-library "libwhipcrack"))
    (lambda (key origin message irritants rest)
      (error "cannot load libwhipcrack.so; add its folder to GUILE_EXTENSIONS_PATH:" irritants))))

(define (foreign name result . parameters)
  (foreign-library-function library (string-append "whip_" name)
                            #:return-type result #:arg-types parameters))

;;; Errors

(define-exception-type &whipcrack-error &error
  make-whipcrack-error whipcrack-error?
  (kind whipcrack-error-kind))

(define (fail kind message . irritants)
  (raise-exception
   (make-exception (make-whipcrack-error kind)
                   (make-exception-with-message (apply simple-format #f message irritants)))))

(define last-error (foreign "last_error" '*))

(define (check status)
  (define kinds
    #(ok invalid file unsupported out-of-memory context-full device cancelled network not-found
         internal))
  (unless (zero? status)
    (fail (if (< status (vector-length kinds)) (vector-ref kinds status) 'unknown)
          "~a" (utf-8 (last-error)))))

;;; Handles

(define-record-type <handle-type>
  (make-handle-type name free printer)
  handle-type?
  (name handle-type-name)
  (free handle-type-free)
  (printer handle-type-printer set-handle-printer!))

(define (handle-type name)
  "The type of the handles that whip_NAME_free frees."
  (make-handle-type name (foreign (string-append name "_free") void '*) #f))

(define models (handle-type "model"))

(define-record-type <handle>
  (make-handle type pointer)
  any-handle?
  (type type-of)
  ;; An atomic box, which holds #f once the handle is closed.
  (pointer handle-pointer))

(set-record-type-printer!
 <handle>
 (lambda (self port)
   (let ((printer (and (atomic-box-ref (handle-pointer self))
                       (handle-type-printer (type-of self)))))
     (simple-format port "#<~a~a>" (handle-type-name (type-of self))
                    (if printer (printer self) "")))))

(define (handle? type x)
  (and (any-handle? x) (eq? type (type-of x))))

(define (close! self)
  "Free a model, a session or any other handle now, without waiting for the collector."
  (unless (any-handle? self)
    (fail 'invalid "expected a handle, not ~s" self))
  (and=> (atomic-box-swap! (handle-pointer self) #f) (handle-type-free (type-of self))))

(define unreachable (make-guardian))

(define (sweep!)
  (let ((dead (unreachable)))
    (when dead
      (close! dead)
      (sweep!))))

(add-hook! after-gc-hook sweep!)

(define (new-handle type)
  (lambda (pointer)
    (let ((self (make-handle type (make-atomic-box pointer))))
      ;; Some handles reach the guardian only after the hook has run.
      (sweep!)
      (unreachable self)
      self)))

;; Tells the collector of memory that it cannot see, so that it runs before that piles up.
(define weigh!
  (foreign-library-function #f "scm_gc_register_allocation" #:arg-types (list size_t)))

;;; Parameters

;; How a Scheme value becomes some of a C function's arguments. CONVERT returns a list of them.
(define-record-type <parameter>
  (parameter types convert)
  parameter?
  (types parameter-types)
  (convert parameter-convert))

;; What the current call's pointers point to, which must be kept from the collector.
(define held (make-thread-local-fluid '()))

(define (hold! x)
  (fluid-set! held (cons x (fluid-ref held)))
  x)

(define (as type what accepts? convert)
  (parameter (list type)
             (lambda (x)
               (unless (accepts? x)
                 (fail 'invalid "expected ~a, not ~s" what x))
               (list (convert x)))))

(define (through prepare kind)
  (parameter (parameter-types kind) (compose (parameter-convert kind) prepare)))

(define (integers type least beyond)
  (as type (simple-format #f "an integer from ~a to ~a" least (1- beyond))
      (lambda (n) (and (exact-integer? n) (<= least n) (< n beyond)))
      identity))

(define u32 (integers uint32 0 (ash 1 32)))
(define u64 (integers uint64 0 (ash 1 64)))
(define i64 (integers int64 (- (ash 1 63)) (ash 1 63)))
(define size (integers size_t 0 (ash 1 (* 8 (sizeof size_t)))))
(define f32 (as float "a real number" real? exact->inexact))
(define f64 (as double "a real number" real? exact->inexact))
(define flag (as uint8 "a boolean" (const #t) (lambda (x) (if x 1 0))))

(define raw
  (as '* "a bytevector or a pointer" (lambda (x) (or (bytevector? x) (pointer? x)))
      (lambda (x) (hold! (if (pointer? x) x (bytevector->pointer x))))))

(define (->string x)
  (if (symbol? x) (symbol->string x) x))

(define text
  (as '* "a string without a NUL"
      (lambda (x) (and (string? (->string x)) (not (string-index (->string x) #\nul))))
      (lambda (x) (hold! (string->pointer (->string x) "UTF-8")))))

(define (handle type)
  (as '* (string-append "a " (handle-type-name type))
      (lambda (x) (handle? type x))
      (lambda (x)
        (or (atomic-box-ref (handle-pointer (hold! x)))
            (fail 'invalid "the ~a is closed" (handle-type-name type))))))

(define (zero-of type)
  (if (eq? type '*) %null-pointer 0))

(define (maybe kind)
  "KIND, or zeros for #f."
  (parameter (parameter-types kind)
             (lambda (x)
               (if x ((parameter-convert kind) x) (map zero-of (parameter-types kind))))))

(define (pack kinds items)
  "A pointer to the items, laid out as a C struct."
  (let ((fields (append-map (lambda (kind x) ((parameter-convert kind) x)) kinds items)))
    (if (null? fields)
        %null-pointer
        (hold! (make-c-struct (append-map parameter-types kinds) fields)))))

(define (in-list . kinds)
  "An array and its length. An item of several KINDS is a list, and becomes a struct."
  (define (fields item)
    (cond ((null? (cdr kinds)) (list item))
          ((and (list? item) (= (length item) (length kinds))) item)
          (else (fail 'invalid "expected a list of ~a, not ~s" (length kinds) item))))
  (parameter (list '* size_t)
             (lambda (items)
               (unless (list? items)
                 (fail 'invalid "expected a list, not ~s" items))
               (list (pack (append-map (const kinds) items) (append-map fields items))
                     (length items)))))

(define (struct . kinds)
  "A struct that starts with its size, from a list of its other fields, each of which may be #f."
  (let ((bytes (sizeof (append-map parameter-types (cons size kinds)))))
    (as '* "a list" list?
        (lambda (fields) (pack (cons size (map maybe kinds)) (cons bytes fields))))))

(define options (struct text size size size text text text))

(define sampling
  (through (lambda (settings)
             (apply (lambda* (#:key temperature seed top-k top-p min-p repetition-penalty
                                    presence-penalty frequency-penalty penalty-window biases
                                    dry-multiplier dry-base dry-allowed-length dry-window
                                    dry-breakers xtc-probability xtc-threshold)
                      (list temperature seed top-k top-p min-p repetition-penalty presence-penalty
                            frequency-penalty penalty-window biases dry-multiplier dry-base
                            dry-allowed-length dry-window (if (null? dry-breakers) '("") dry-breakers)
                            xtc-probability xtc-threshold))
                    settings))
           (struct f32 u32 u32 f32 f32 f32 f32 f32 size (in-list u32 f32)
                   f32 f32 size size (in-list text) f32 f32)))

;;; Results

;; What a C function writes through a pointer.
(define-record-type <result>
  (make-result type convert)
  result?
  (type result-type)
  (convert result-convert))

(define* (out type #:optional (convert identity))
  (make-result type convert))

(define (pointer-at bytes index)
  (dereference-pointer (bytevector->pointer bytes (* index (sizeof '*)))))

(define free (foreign "free" void '*))

(define* (utf-8 pointer #:optional (size -1))
  (pointer->string pointer size "UTF-8"))

(define (new-text pointer)
  (let ((copy (utf-8 pointer)))
    (free pointer)
    copy))

(define (take-bytes pointer size)
  (let ((copy (bytevector-copy (pointer->bytevector pointer size))))
    (free pointer)
    copy))

(define (device pointer)
  (and (not (null-pointer? pointer))
       (match (parse-c-struct pointer (list '* '* '* '* '* uint64))
         ((id name kind driver path memory)
          `((id . ,(utf-8 id)) (name . ,(utf-8 name)) (kind . ,(string->symbol (utf-8 kind)))
            (driver . ,(utf-8 driver)) (path . ,(utf-8 path))
            (memory . ,(and (positive? memory) memory)))))))

;;; Functions

(define after-call (make-hook))

(define (make-foreign name . signature)
  (let* ((inputs (filter parameter? signature))
         (results (filter result? signature))
         (function (apply foreign name int32
                          (append (append-map parameter-types inputs) (map (const '*) results)))))
    (define (call arguments)
      (with-fluids ((held '()))
        (let ((places (map (lambda (_) (bytevector->pointer (make-bytevector 8 0))) results)))
          (check (apply function
                        (append (append-map (lambda (input x) ((parameter-convert input) x))
                                            inputs arguments)
                                places)))
          (apply values
                 (map (lambda (result place)
                        ((result-convert result)
                         (car (parse-c-struct place (list (result-type result))))))
                      results places)))))
    (lambda arguments
      (dynamic-wind noop (lambda () (call arguments)) (lambda () (run-hook after-call))))))

;; Defines NAME to call whip_SYMBOL, which takes some parameters and then the places for its
;; results. It returns those as values, or raises the library's message.
(define-syntax-rule (define-foreign name symbol parameter-or-result ...)
  (define name (make-foreign symbol parameter-or-result ...)))

(define (call-with-pointer kind x function)
  (with-fluids ((held '()))
    (apply function ((parameter-convert kind) x))))

;;; Progress

(define (call-with-progress progress call)
  "Call CALL with a C callback for PROGRESS. Nothing may unwind through the library, so an exception
waits until CALL is over, and any other way out is refused."
  (define deferred #f)
  (define (callback user stage done total)
    (unless deferred
      (let/ec return
        (dynamic-wind
          (lambda ()
            (set! deferred (lambda () (fail 'invalid "a progress procedure must return or raise"))))
          (lambda ()
            (with-exception-handler
             (lambda (error) (set! deferred (lambda () (raise-exception error))))
             (lambda () (progress (utf-8 stage) done total) (set! deferred #f))
             #:unwind? #t))
          return))))
  (let ((result (call (and progress
                           (procedure->pointer void callback (list '* '* uint64 uint64))))))
    (if deferred (deferred) result)))
